//! A client's bytes as frames, methods and content. What is read and written again must not change.

#![no_main]

use amq_protocol::protocol::{AMQPClass, basic, channel, queue};
use wire::frame::{self, Frame};
use wire::method::{self, Envelope, Method};
use wire::properties::Properties;
use wire::table::Table;

const FRAME_MAX: usize = 4096;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // Most random input fails at the end marker, so it is also offered as a payload.
    check_method(input);
    check_content_header(input);

    let mut rest = input;
    while let Ok(Some(frame)) = Frame::parse(rest, FRAME_MAX) {
        let (wire, after) = rest.split_at(frame.size());
        assert!(frame.payload.len() <= FRAME_MAX);
        assert!(matches!(Frame::parse(&wire[..wire.len() - 1], FRAME_MAX), Ok(None)), "a part is not a frame");
        let mut written = Vec::new();
        frame::put(frame.kind, frame.channel, &mut written, |out| out.extend_from_slice(frame.payload));
        assert_eq!(written, wire);
        match frame.kind {
            frame::METHOD => check_method(frame.payload),
            frame::HEADER => check_content_header(frame.payload),
            _ => {}
        }
        rest = after;
    }
});

/// Whatever name a client chooses, the broker must be able to say it back.
fn check_method(payload: &[u8]) {
    let mut written = Vec::new();
    let name = match Method::parse(payload) {
        Ok(Method::Publish(publish)) => {
            Envelope::Return.put(1, publish.exchange, publish.routing_key, &mut written);
            return assert_eq!(only_frame(&written).size(), written.len());
        }
        Ok(Method::Other(method)) => match *method {
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) => {
                if let Ok(arguments) = Table::encode(&declare.arguments) {
                    assert_eq!(Table(&arguments).fields().count(), declare.arguments.inner().len());
                }
                declare.queue
            }
            AMQPClass::Basic(basic::AMQPMethod::Consume(consume)) => consume.consumer_tag,
            _ => return,
        },
        _ => return,
    };
    let close = channel::Close { reply_code: 404, reply_text: name, class_id: 50, method_id: 10 };
    let close = AMQPClass::Channel(channel::AMQPMethod::Close(close));
    method::put(1, &close, &mut written);
    assert!(matches!(Method::parse(only_frame(&written).payload), Ok(Method::Other(read)) if *read == close));
}

fn check_content_header(payload: &[u8]) {
    let Ok((_, wire)) = frame::parse_content_header(payload) else { return };
    let Ok(properties) = Properties::parse(wire) else { return };
    let mut written = Vec::new();
    properties.encode(&mut written);
    assert_eq!(Properties::parse(&written), Ok(properties));
    assert_eq!(written[2..], wire[2..], "only the unused flags may change");
}

fn only_frame(wire: &[u8]) -> Frame<'_> {
    Frame::parse(wire, FRAME_MAX).expect("the frame is well formed").expect("the frame is whole")
}
