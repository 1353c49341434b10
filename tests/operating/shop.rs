//! The order example on real servers, with the environment that the Compose file gives it.

use std::process::Command;

use ackord_test_servers::{Daemon, Postgres, Redis, free_port, output_of, program};
use serde_json::{Value, json};

use crate::examples::example;
use crate::site::{Site, ackord, http_get};

pub struct Shop {
    pub service: Daemon,
    pub site: Site,
    environment: [(&'static str, String); 4],
    port: u16,
    _redis: Redis,
}

impl Shop {
    pub fn start(site: Site, payment_timeout: &str) -> Self {
        let (redis, port) = (Redis::start(), free_port());
        let environment = [
            ("ACKORD_OUTBOX", Postgres::shared().new_database()),
            ("ACKORD_BROKER", site.url()),
            ("ACKORD_MANAGEMENT", site.management()),
            ("ACKORD_DEDUP", redis.url()),
        ];
        Self { service: launch(&environment, port, payment_timeout), site, environment, port, _redis: redis }
    }

    pub fn restart(&mut self, payment_timeout: &str) {
        self.service.kill();
        self.service = launch(&self.environment, self.port, payment_timeout);
    }

    pub fn ackord(&self, arguments: &str) -> Command {
        let mut command = ackord(arguments);
        command.envs(self.environment.clone());
        command
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    /// Orders two mugs, and gives the HTTP status.
    pub fn place(&self, id: &str, currency: &str, card: &str) -> u16 {
        let order = json!({
            "id": id, "email": "buyer@example.com", "sku": "mug", "quantity": 2, "cents": 1999, "currency": currency, "card": card,
        });
        let request = ureq::post(self.url("/orders")).config().http_status_as_error(false).build();
        request.send_json(order).unwrap().status().as_u16()
    }

    pub fn order(&self, id: &str) -> Value {
        serde_json::from_str(&http_get(&self.url(&format!("/orders/{id}"))).unwrap()).unwrap()
    }

    pub fn sql(&self, query: &str) -> String {
        let [(_, database), ..] = &self.environment;
        output_of(program("psql").args(["--no-psqlrc", "--tuples-only", "--command", query, database])).trim().into()
    }
}

fn launch(environment: &[(&str, String)], port: u16, payment_timeout: &str) -> Daemon {
    let mut command = example("orders");
    command.args([
        "--listen",
        &format!("127.0.0.1:{port}"),
        "--metrics",
        "127.0.0.1:0",
        "--payment-timeout",
        payment_timeout,
    ]);
    let mut service = Daemon::start(command.envs(environment.iter().cloned()));
    service.await_output("taking orders");
    service
}
