//! A real Prometheus on one of the deployment's own settings files, with only addresses and intervals changed.

use std::fs;

use ackord_test_servers::{Daemon, free_port, program};
use serde_json::Value;

use crate::site::{PASSWORD, Site, in_repository, read_repository};

pub struct Prometheus {
    port: u16,
    _server: Daemon,
}

impl Prometheus {
    pub fn start(settings: &str, site: &Site, service_port: u16) -> Self {
        let (port, folder) = (free_port(), site.folder.path());
        let broker = format!("127.0.0.1:{}", site.metrics_port);
        let settings = read_repository(&format!("deploy/prometheus/{settings}"))
            // A scrape may take as long as the interval, and RabbitMQ's can be slow.
            .replace("15s", if site.bundled.is_some() { "500ms" } else { "3s" })
            .replace("orders:9464", &format!("127.0.0.1:{service_port}"))
            .replace("broker:15672", &broker)
            .replace("broker:15692", &broker)
            .replace("/run/secrets/", "");
        fs::write(folder.join("prometheus.yml"), settings).unwrap();
        fs::write(folder.join("broker_password"), PASSWORD).unwrap();
        fs::copy(in_repository("deploy/prometheus/alerts.yml"), folder.join("alerts.yml")).unwrap();

        let mut command = program("prometheus");
        command.arg("--config.file").arg(folder.join("prometheus.yml"));
        command.args(["--storage.tsdb.path", "data", "--web.listen-address", &format!("127.0.0.1:{port}")]);
        let mut server = Daemon::start(&command);
        server.await_output("Server is ready");
        Self { port, _server: server }
    }

    /// The values of an instant query.
    pub fn values(&self, query: &str) -> Vec<f64> {
        let request = ureq::get(format!("http://127.0.0.1:{}/api/v1/query", self.port)).query("query", query);
        let answer: Value =
            request.call().unwrap_or_else(|error| panic!("{query}: {error}")).body_mut().read_json().unwrap();
        let samples = answer["data"]["result"].as_array().unwrap();
        samples.iter().map(|sample| sample["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    pub fn has_data(&self, query: &str) -> bool {
        self.values(query).iter().any(|value| value.is_finite())
    }
}
