//! `ackord broker`

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use ackord::broker::{self, Administrator, Broker, Config, Tls};
use anyhow::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::terminal;

const AMQP: &str = "127.0.0.1:5672";
const HTTP: &str = "127.0.0.1:15672";
/// It has no flag, since every user of a machine can read the arguments of its processes.
const ADMIN_PASSWORD: &str = "ACKORD_ADMIN_PASSWORD";

/// Run the bundled AMQP 0-9-1 broker until SIGTERM. It creates its data folder if that is missing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ackord broker --data /var/lib/ackord")]
pub struct Arguments {
    /// The data folder [default: ackord-data]
    #[arg(long, value_name = "DIR", global = true)]
    data: Option<PathBuf>,
    /// Listen for AMQP here [default: 127.0.0.1:5672]
    #[arg(long, value_name = "ADDR")]
    amqp: Option<SocketAddr>,
    /// Serve the console, the management API and /metrics here [default: 127.0.0.1:15672]
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
    /// Speak only TLS on both ports, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// Make this user an administrator, in place of guest. Its password is in ACKORD_ADMIN_PASSWORD, or in a file
    #[arg(long, value_name = "NAME")]
    admin_user: Option<String>,
    /// Read the administrator's password from this file
    #[arg(long, value_name = "FILE", requires = "admin_user")]
    admin_password_file: Option<PathBuf>,
    /// Read settings from this TOML file; flags win over it
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Read every message in a stopped broker's folder, and report any damage. The folder is not changed
    #[command(after_help = "Example:\n  ackord broker check --data /var/lib/ackord --salvage /var/lib/ackord-new")]
    Check {
        /// Also copy the topology and every sound message to this new folder
        #[arg(long, value_name = "DIR")]
        salvage: Option<PathBuf>,
    },
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut config = arguments.config.as_deref().map_or_else(|| Ok(Config::default()), Config::from_file)?;
    config.data = arguments.data.unwrap_or(config.data);
    if let Some(Command::Check { salvage }) = arguments.command {
        return check(&config.data, salvage.as_deref());
    }
    config.amqp = arguments.amqp.or(config.amqp).or(Some(AMQP.parse()?));
    config.http = arguments.http.or(config.http).or(Some(HTTP.parse()?));
    config.administrator = administrator(arguments.admin_user, arguments.admin_password_file)?.or(config.administrator);
    let tls = arguments.tls_certificate.zip(arguments.tls_key).map(|(certificate, key)| Tls { certificate, key });
    config.tls = tls.or(config.tls);
    let secure = if config.tls.is_some() { "s" } else { "" };

    // Each connection takes a file, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let signal = ackord::shutdown_signal();
    let broker = Broker::start(config)?;
    if let (Some(amqp), Some(http)) = (broker.amqp_address(), broker.http_address()) {
        eprintln!("listening on amqp{secure}://{amqp} and http{secure}://{http}");
    }
    tokio::select! {
        () = signal => {}
        error = broker.failed() => return Err(error.into()),
    }
    Ok(broker.stop()?)
}

fn administrator(user: Option<String>, file: Option<PathBuf>) -> Result<Option<Administrator>> {
    let password = std::env::var_os(ADMIN_PASSWORD).map(|password| password.into_string()).transpose();
    let Ok(password) = password else { bail!("{ADMIN_PASSWORD} is not UTF-8") };
    Ok(match (user, password, file) {
        (None, None, _) => None,
        (Some(user), Some(password), None) => Some(Administrator::new(user, password)),
        (Some(user), None, Some(file)) => Some(Administrator::with_password_file(user, file)),
        (None, Some(_), _) => bail!("{ADMIN_PASSWORD} is set, but neither --admin-user nor ACKORD_ADMIN_USER is"),
        (Some(_), ..) => bail!("an administrator needs either {ADMIN_PASSWORD} or --admin-password-file"),
    })
}

fn check(data: &Path, salvage: Option<&Path>) -> Result<()> {
    let report = salvage.map_or_else(|| broker::check(data), |into| broker::salvage(data, into))?;
    report.damage.iter().try_for_each(terminal::print)?;
    let copied = salvage.map(|into| format!(", and copied to {}", into.display())).unwrap_or_default();
    terminal::print(format!("{} messages are sound{copied}", report.messages))?;
    if !report.damage.is_empty() {
        bail!("{} is damaged in {} place(s)", data.display(), report.damage.len());
    }
    Ok(())
}
