//! The methods of class `connection`.

use amq_protocol::protocol::AMQPClass;
use amq_protocol::protocol::connection::{self, AMQPMethod};
use amq_protocol::types::{AMQPValue, FieldTable};

use super::connection::{Capabilities, Phase};
use super::login::{Applicant, Denial, Login, Verdict};
use super::refusal::{Code, Culprit, Refusal};
use super::{ConnectionKey, Engine};
use crate::access::{Credentials, MECHANISMS};
use crate::wire::frame::PROTOCOL_HEADER;

/// What clients of AMQP 0-9 send. They differ from 0-9-1 in nothing that is served here.
const OLDER_HEADER: &[u8; 8] = b"AMQP\x01\x01\0\x09";
const START_OK: Culprit = (10, 11);
const SMALLEST_FRAME: u32 = 8192;
const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

fn server_properties() -> FieldTable {
    let (mut properties, mut capabilities) = (FieldTable::default(), FieldTable::default());
    for name in CAPABILITIES {
        capabilities.insert(name.into(), AMQPValue::Boolean(true));
    }
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    for (name, value) in [
        ("product", "Ackord"),
        ("version", env!("CARGO_PKG_VERSION")),
        ("platform", "Rust"),
        ("cluster_name", "ackord"),
    ] {
        properties.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    properties
}

fn capabilities(client_properties: &FieldTable) -> Capabilities {
    let table = client_properties.inner().get("capabilities").and_then(AMQPValue::as_field_table);
    let has = |name| table.and_then(|table| table.inner().get(name)) == Some(&AMQPValue::Boolean(true));
    Capabilities {
        blocked: has("connection.blocked"),
        cancel_notify: has("consumer_cancel_notify"),
        authentication_failure_close: has("authentication_failure_close"),
    }
}

impl Engine {
    /// Answers the first eight bytes. Any other protocol is told which one is spoken here.
    pub(super) fn on_protocol_header(&mut self, key: ConnectionKey, header: &[u8; 8]) {
        if header != PROTOCOL_HEADER && header != OLDER_HEADER {
            let protocol = match header {
                [b'A', b'M', b'Q', b'P', _, 1, 0, 0] => "AMQP 1.0",
                [0x16, 0x03, ..] => "TLS",
                _ => "its protocol",
            };
            tracing::warn!(peer = ?self.connections[key].peer, "refusing a client: {protocol} is not served here");
            self.outbox(key).raw(PROTOCOL_HEADER);
            return self.end_connection(key);
        }
        let start = connection::Start {
            version_major: 0,
            version_minor: 9,
            server_properties: server_properties(),
            mechanisms: MECHANISMS.into(),
            locales: "en_US".into(),
        };
        self.answer(key, AMQPMethod::Start(start), Phase::AwaitingStartOk);
    }

    pub(super) fn on_connection_method(&mut self, key: ConnectionKey, method: AMQPMethod) -> Result<(), Refusal> {
        match (self.connections[key].phase, method) {
            (_, AMQPMethod::Close(_)) => self.take_leave(key, AMQPMethod::CloseOk(connection::CloseOk {})),
            (Phase::Closing, AMQPMethod::CloseOk(_)) => self.end_connection(key),
            (Phase::Closing, _) => {}
            (Phase::AwaitingStartOk, AMQPMethod::StartOk(start)) => self.log_in(key, &start),
            (Phase::AwaitingTuneOk, AMQPMethod::TuneOk(tune)) => self.tune(key, &tune)?,
            (Phase::AwaitingOpen, AMQPMethod::Open(open)) => self.open_connection(key, open.virtual_host.as_str())?,
            (Phase::Open, AMQPMethod::UpdateSecret(_)) => {
                self.answer(key, AMQPMethod::UpdateSecretOk(connection::UpdateSecretOk {}), Phase::Open);
            }
            (Phase::Open, AMQPMethod::Blocked(_) | AMQPMethod::Unblocked(_)) => {}
            (phase, _) => return Err(phase.unexpected_method()),
        }
        Ok(())
    }

    fn answer(&mut self, key: ConnectionKey, method: AMQPMethod, next: Phase) {
        self.outbox(key).method(0, AMQPClass::Connection(method));
        self.connections[key].phase = next;
    }

    fn log_in(&mut self, key: ConnectionKey, start: &connection::StartOk) {
        let properties = self.encode_arguments(&start.client_properties).unwrap_or_default();
        let connection = &mut self.connections[key];
        connection.capabilities = capabilities(&start.client_properties);
        (connection.origin.mechanism, connection.origin.properties) = (start.mechanism.as_str().into(), properties);
        connection.phase = Phase::AwaitingVerdict;
        match Credentials::parse(start.mechanism.as_str(), start.response.as_bytes()).zip(connection.peer) {
            Some((credentials, peer)) => {
                let (address, applicant) = (peer.ip().to_canonical(), Applicant::Connection(key));
                self.start_login(Login { credentials, address, is_local: address.is_loopback(), applicant });
            }
            None => self.conclude_login(key, Err(Denial::WrongPassword)),
        }
    }

    pub(super) fn awaits_verdict(&self, key: ConnectionKey) -> bool {
        self.connections.get(key).is_some_and(|connection| connection.phase == Phase::AwaitingVerdict)
    }

    pub(super) fn conclude_login(&mut self, key: ConnectionKey, verdict: Verdict) {
        let connection = &mut self.connections[key];
        match verdict {
            Ok(user) => {
                connection.user = user;
                let tune = connection::Tune {
                    channel_max: self.config.max_channels,
                    frame_max: self.config.max_frame_bytes,
                    heartbeat: self.config.heartbeat.as_secs() as u16,
                };
                self.answer(key, AMQPMethod::Tune(tune), Phase::AwaitingTuneOk);
            }
            Err(denial) if connection.capabilities.authentication_failure_close => {
                let mechanism = &connection.origin.mechanism;
                let why = if denial == Denial::WrongPassword { String::new() } else { format!(" {denial}.") };
                let reason = format!("Login was refused using authentication mechanism {mechanism}.{why}");
                self.fail_connection(key, Code::AccessRefused.because(reason), START_OK);
            }
            Err(_) => self.end_connection(key),
        }
    }

    fn tune(&mut self, key: ConnectionKey, tune: &connection::TuneOk) -> Result<(), Refusal> {
        let negotiate = |name, value: u32, least, most| match value {
            0 => Err(format!("negotiated {name} = 0 (no limit) is higher than the maximum allowed value ({most})")),
            _ if value < least => {
                Err(format!("negotiated {name} = {value} is lower than the minimum allowed value ({least})"))
            }
            _ if value > most => {
                Err(format!("negotiated {name} = {value} is higher than the maximum allowed value ({most})"))
            }
            _ => Ok(value),
        };
        let refuse = |reason| Code::NotAllowed.because(reason);
        let frame_max =
            negotiate("frame_max", tune.frame_max, SMALLEST_FRAME, self.config.max_frame_bytes).map_err(refuse)?;
        let channel_max =
            negotiate("channel_max", tune.channel_max.into(), 1, self.config.max_channels.into()).map_err(refuse)?;
        let connection = &mut self.connections[key];
        connection.outbox.frame_max = Some(frame_max as usize);
        connection.channel_max = channel_max as u16;
        connection.heartbeat = u64::from(tune.heartbeat) * 1000;
        connection.phase = Phase::AwaitingOpen;
        Ok(())
    }

    fn open_connection(&mut self, key: ConnectionKey, host: &str) -> Result<(), Refusal> {
        let most = self.config.max_connections;
        let is_open_socket = |other: &&super::Connection| other.phase == Phase::Open && other.peer.is_some();
        if self.connections.len() > most && self.connections.values().filter(is_open_socket).count() >= most {
            return Err(
                Code::NotAllowed.because(format!("connection refused: node connection limit ({most}) is reached"))
            );
        }
        self.enter_host(key, host)?;
        self.answer(key, AMQPMethod::OpenOk(connection::OpenOk {}), Phase::Open);
        self.start_heartbeats(key);
        Ok(())
    }
}
