//! The flags by which `trace` and `doctor` find a service's parts.

use ackord::diagnosis::Deployment;

#[derive(clap::Args)]
pub struct Parts {
    /// The broker, or several separated by commas
    #[arg(long, value_name = "URL")]
    broker: Option<String>,
    /// The dedup store: redis://, sqlite://PATH or postgres://
    #[arg(long, value_name = "URL")]
    dedup: Option<String>,
    /// The outbox, and any inbox in its database: sqlite://PATH or postgres://
    #[arg(long, value_name = "URL")]
    outbox: Option<String>,
    /// The broker's management API, as in the example. Without a login it takes that of --broker
    #[arg(long, value_name = "URL")]
    management: Option<String>,
    /// The subscriptions, separated by commas [default: all that --management lists]
    #[arg(long, value_delimiter = ',')]
    queue: Vec<String>,
}

impl Parts {
    /// Exits as for any mistake in the arguments if there is nothing to look at.
    pub fn deployment(self) -> Deployment {
        let Self { broker, dedup, outbox, management, queue } = self;
        if [&broker, &dedup, &outbox, &management].iter().all(|url| url.is_none()) {
            let mistake = "give at least one of --broker, --dedup, --outbox and --management\n";
            clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, mistake).exit();
        }
        let subscriptions = queue.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect();
        Deployment { broker, dedup, outbox, management, subscriptions }
    }
}
