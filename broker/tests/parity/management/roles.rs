//! Every route, tried by every role.

use serde_json::json;

use super::api::{Api, escape};
use super::nodes::{Host, PASSWORD, on_both};
use crate::client::consume;

/// The least role, the status that it gets, and the request. Any lesser role gets 401. One role's requests undo each
/// other. Two statuses are the bundled broker's and RabbitMQ's, and RabbitMQ is not asked where it has a dash.
const ROUTES: &str = r#"
    anyone        200 GET health/checks/is-in-service
    anyone        200 GET health/checks/ready-to-serve-clients
    anyone        200 GET health/checks/below-node-connection-limit
    anyone        200/- GET /metrics
    anyone        204/- DELETE login
    management    200/- POST login {"username": "{user}", "password": "{password}"}
    management    200 GET overview
    management    200 GET cluster-name
    management    200 GET whoami
    management    200 GET aliveness-test/{vhost}
    management    200 GET health/checks/alarms
    management    200 GET health/checks/local-alarms
    management    200 GET health/checks/port-listener/{port}
    management    200 GET health/checks/protocol-listener/{protocol}
    management    200 GET health/checks/virtual-hosts
    management    200 GET health/checks/node-is-quorum-critical
    management    200 GET healthchecks/node
    management    200 GET feature-flags
    management    200 GET vhosts
    management    200 GET vhosts/{vhost}/connections
    management    200 GET vhosts/{vhost}/channels
    management    200 GET vhost-limits
    management    200 GET vhost-limits/{vhost}
    management    200 GET user-limits
    management    200 GET policies
    management    200 GET policies/{vhost}
    management    200 GET operator-policies
    management    200 GET operator-policies/{vhost}
    management    200 GET connections
    management    200 GET connections/{connection}
    management    200 GET connections/{connection}/channels
    management    200 GET connections/username/{user}
    management    200 GET channels
    management    200 GET channels/{channel}
    management    200 GET consumers
    management    200 GET consumers/{vhost}
    management    204 DELETE connections/{connection}
    management    204 DELETE connections/username/{user}
    management    201 PUT exchanges/{vhost}/{name} {"type": "direct"}
    management    201 PUT queues/{vhost}/{name} {"durable": true}
    management    201 POST bindings/{vhost}/e/{name}/q/{name} {"routing_key": "{name}"}
    management    201 POST bindings/{vhost}/e/{name}/e/{name} {"routing_key": "{name}"}
    management    200 GET exchanges
    management    200 GET exchanges/{vhost}
    management    200 GET exchanges/{vhost}/{name}
    management    200 GET exchanges/{vhost}/{name}/bindings/source
    management    200 GET exchanges/{vhost}/{name}/bindings/destination
    management    200 POST exchanges/{vhost}/{name}/publish {message}
    management    200/- POST exchanges/{vhost}/{name}/route {}
    management    200 GET queues
    management    200 GET queues/detailed
    management    200 GET queues/{vhost}
    management    200 GET queues/{vhost}/{name}
    management    200 GET queues/{vhost}/{name}/bindings
    management    200 POST queues/{vhost}/{name}/get {"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"}
    management    200/- POST queues/{vhost}/{name}/move {"destination": "consumed"}
    management    204 DELETE queues/{vhost}/{name}/contents
    management    200 GET bindings
    management    200 GET bindings/{vhost}
    management    200 GET bindings/{vhost}/e/{name}/q/{name}
    management    200 GET bindings/{vhost}/e/{name}/e/{name}
    management    200 GET bindings/{vhost}/e/{name}/q/{name}/{name}
    management    200 GET bindings/{vhost}/e/{name}/e/{name}/{name}
    management    204 DELETE bindings/{vhost}/e/{name}/q/{name}/{name}
    management    204 DELETE bindings/{vhost}/e/{name}/e/{name}/{name}
    management    204 DELETE queues/{vhost}/{name}
    management    204 DELETE exchanges/{vhost}/{name}
    policymaker   201 PUT policies/{vhost}/{name} {"pattern": "^none$", "definition": {"max-length": 1}}
    policymaker   200 GET policies/{vhost}/{name}
    policymaker   204 DELETE policies/{vhost}/{name}
    policymaker   201 PUT parameters/{component}/{vhost}/{parameter} {"value": {"max-queues": 100}}
    policymaker   200 GET parameters
    policymaker   200 GET parameters/{component}
    policymaker   200 GET parameters/{component}/{vhost}
    policymaker   200 GET parameters/{component}/{vhost}/{parameter}
    policymaker   204 DELETE parameters/{component}/{vhost}/{parameter}
    policymaker   200 GET global-parameters
    policymaker   400/201 PUT global-parameters/{name} {"value": 1}
    policymaker   404/204 DELETE global-parameters/{name}
    monitoring    200 GET nodes
    monitoring    200 GET nodes/{node}
    monitoring    200/- GET /metrics/queues
    administrator 200 GET definitions
    administrator 204 POST definitions {}
    administrator 200 GET definitions/{vhost}
    administrator 204 POST definitions/{vhost} {}
    administrator 201 PUT vhosts/{name}
    administrator 200 GET vhosts/{name}
    administrator 204 DELETE vhosts/{name}
    administrator 200 GET vhosts/{vhost}/permissions
    administrator 200 GET vhosts/{vhost}/topic-permissions
    administrator 204 PUT vhost-limits/{vhost}/{limit} {"value": 100}
    administrator 204 DELETE vhost-limits/{vhost}/{limit}
    administrator 400/201 PUT operator-policies/{vhost}/{name} {"pattern": "^none$", "definition": {"max-length": 1}}
    administrator 404/204 DELETE operator-policies/{vhost}/{name}
    administrator 201 PUT users/{name} {"password_hash": "", "tags": ""}
    administrator 201 PUT permissions/{vhost}/{name} {"configure": "", "write": "", "read": ""}
    administrator 400/201 PUT topic-permissions/{vhost}/{name} {"exchange": "amq.topic", "write": "", "read": ""}
    administrator 400/204 PUT user-limits/{name}/{user_limit} {"value": 1}
    administrator 200 GET users
    administrator 200 GET users/without-permissions
    administrator 200 GET users/{name}
    administrator 200 GET users/{name}/permissions
    administrator 200 GET users/{name}/topic-permissions
    administrator 200 GET permissions
    administrator 200 GET topic-permissions
    administrator 200 GET permissions/{vhost}/{name}
    administrator 204 DELETE permissions/{vhost}/{name}
    administrator 204 DELETE users/{name}
    administrator 204 POST users/bulk-delete {"users": []}
"#;

const MESSAGE: &str = r#"{"routing_key": "", "properties": {}, "payload": "", "payload_encoding": "string"}"#;

struct Route {
    least_role: &'static str,
    status: &'static str,
    request: &'static str,
}

fn routes(is_bundled: bool) -> impl Iterator<Item = Route> {
    ROUTES.trim().lines().filter_map(move |line| {
        let (least_role, rest) = line.trim().split_once(' ').unwrap();
        let (statuses, request) = rest.trim().split_once(' ').unwrap();
        let (bundled, rabbitmq) = statuses.split_once('/').unwrap_or((statuses, statuses));
        Some(Route { least_role, status: if is_bundled { bundled } else { rabbitmq }, request })
            .filter(|route| route.status != "-")
    })
}

impl Route {
    fn admits(&self, role: &str) -> bool {
        match self.least_role {
            "anyone" => true,
            "management" => !role.is_empty(),
            least => role == least || role == "administrator",
        }
    }
}

/// Gives the parts of the routes' paths their values.
fn fill(script: &str, host: &Host, user: &str, connection: &str) -> String {
    let node = host.node.guest().get("overview")["node"].take();
    let values = [
        ("vhost", &*host.name),
        ("user", user),
        ("password", PASSWORD),
        ("name", &format!("made-in-{}", host.name)),
        ("connection", &escape(connection)),
        ("channel", &escape(&format!("{connection} (1)"))),
        ("node", node.as_str().unwrap()),
        ("port", &host.node.amqp.to_string()),
        ("protocol", "amqp"),
        ("component", "vhost-limits"),
        ("parameter", "limits"),
        ("limit", "max-queues"),
        ("user_limit", "max-channels"),
        ("message", MESSAGE),
    ];
    values.iter().fold(script.into(), |script, (name, value)| script.replace(&format!("{{{name}}}"), value))
}

fn try_every_route(role: &str, api: fn(&Host, &str) -> Api) {
    on_both(|host| {
        let user = host.user(role);
        let channel = host.connect(&user).unwrap().channel();
        host.play(r#"PUT queues/$host/consumed {"durable": true} -> 201"#);
        channel.start(consume("consumed"));
        let fill = |script: &str| fill(script, host, &user, &host.name_of(&channel.connection));
        host.play(&fill("GET channels/{channel} ~> 200\nGET connections/{connection} ~> 200"));
        let step = |route: Route| match route.request {
            request if !route.admits(role) => format!("{request} -> 401\n"),
            // RabbitMQ fails some of these while another test's virtual host starts or ends.
            request if request.starts_with("GET") => format!("{request} ~> {}\n", route.status),
            request => format!("{request} -> {}\n", route.status),
        };
        api(host, &user).play(&fill(&routes(host.node.is_bundled).map(step).collect::<String>()));
    });
}

fn logged_in(host: &Host, user: &str) -> Api {
    host.node.api(user, PASSWORD)
}

#[test]
fn without_a_login_only_the_probes_answer() {
    try_every_route("", |host, _| Api::anonymous(host.node.http));
}

#[test]
fn a_user_with_no_role_has_no_route() {
    try_every_route("", logged_in);
}

#[test]
fn the_management_role_has_its_routes_and_no_others() {
    try_every_route("management", logged_in);
}

#[test]
fn the_policymaker_role_has_its_routes_and_no_others() {
    try_every_route("policymaker", logged_in);
}

#[test]
fn the_monitoring_role_has_its_routes_and_no_others() {
    try_every_route("monitoring", logged_in);
}

#[test]
fn an_administrator_has_every_route() {
    try_every_route("administrator", logged_in);
}

#[test]
fn no_route_lets_a_lesser_role_into_a_virtual_host_without_permissions() {
    on_both(|own| {
        let foreign = Host::new(own.node);
        foreign.play(&fill(
            r#"PUT exchanges/{vhost}/{name} {"type": "direct"} -> 201
               PUT queues/{vhost}/{name} {"durable": true} -> 201"#,
            &foreign,
            "",
            "",
        ));
        let channel = foreign.channel();
        channel.start(consume(&channel.queue(json!({}))));
        foreign.play(r#"GET consumers/$host ~> 200 [{"ack_required": true}]"#);
        for role in ["management", "policymaker", "monitoring"] {
            let step = |Route { request, .. }| match (role, request) {
                ("monitoring", "GET consumers/{vhost}" | "GET vhost-limits/{vhost}") => format!("{request} -> 200\n"),
                (_, "GET consumers/{vhost}") => format!("{request} -> 200 []\n"),
                _ => format!("{request} -> 401\n"),
            };
            let within = routes(own.node.is_bundled).filter(|route| route.request.contains("{vhost}"));
            own.play_as(&own.user(role), &fill(&within.map(step).collect::<String>(), &foreign, "", ""));
        }
    });
}

#[test]
fn lists_hold_only_what_a_role_may_see() {
    on_both(|own| {
        let foreign = Host::new(own.node);
        let channel = foreign.channel();
        channel.start(consume(&channel.queue(json!({}))));
        foreign.play(
            r#"PUT policies/$host/short {"pattern": "", "definition": {"max-length": 1}} -> 201
               PUT vhost-limits/$host/max-queues {"value": 9} -> 204
               GET vhosts/$host/connections ~> 200 [{"user": "guest"}]
               GET vhosts/$host/channels ~> 200 [{"user": "guest"}]
               GET consumers/$host ~> 200 [{"ack_required": true}]"#,
        );
        let lists = "vhosts connections channels consumers queues exchanges bindings policies vhost-limits";
        let seen = |role: &str| {
            let (api, name) = (logged_in(own, &own.user(role)), format!("\"{}\"", foreign.name));
            lists.split(' ').filter(|list| api.get(list).to_string().contains(&name)).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(
            ["management", "policymaker", "monitoring", "administrator"].map(seen),
            ["", "", "vhosts connections channels consumers vhost-limits", lists]
        );
    });
}

#[test]
fn the_table_has_every_route_of_the_bundled_broker() {
    let shape = |path: &str| {
        let parts = path.trim_start_matches('/').split('/');
        parts.map(|part| if part.starts_with('{') { "*" } else { part }).collect::<Vec<_>>().join("/")
    };
    let tried: Vec<_> = routes(true).map(|route| shape(route.request.split(' ').nth(1).unwrap())).collect();
    let source = include_str!("../../../src/management/routes.rs");
    let served: Vec<_> = source.split(".route(").skip(1).map(|rest| shape(rest.split('"').nth(1).unwrap())).collect();
    assert_eq!(served.iter().find(|path| !tried.contains(path)), None);
    assert_eq!(tried.iter().find(|path| !served.contains(path)), None);
}
