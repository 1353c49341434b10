//! Runs a broker until it is killed: `cargo run -p ackord-broker --example serve -- ./data 127.0.0.1:5672`

use ackord_broker::{Broker, Config};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let mut config = Config::new(arguments.next().ok_or("usage: serve FOLDER [AMQP_ADDRESS [HTTP_ADDRESS]]")?);
    config.amqp = Some(arguments.next().as_deref().unwrap_or("127.0.0.1:5672").parse()?);
    config.http = arguments.next().map(|address| address.parse()).transpose()?;
    let broker = Broker::start(config)?;
    println!("{}", broker.amqp_address().ok_or("no AMQP port")?);
    Err(broker.failed().await.into())
}
