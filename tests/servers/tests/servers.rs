//! The promises that other tests rely on: data across restarts, faults that bite, and no stray process.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use ackord_test_servers::{Postgres, Proxy, RabbitMq, Redis, output_of, program, python};

fn connect(port: u16) -> std::io::Result<TcpStream> {
    TcpStream::connect(("127.0.0.1", port))
}

#[test]
fn redis_keeps_its_data_across_a_kill() {
    let mut redis = Redis::start_with(&["--maxmemory", "10mb"]);
    let url = redis.url();
    let ask = |words: &[&str]| output_of(program("redis-cli").args(["-u", &url]).args(words));
    assert_eq!(ask(&["config", "get", "maxmemory"]), "maxmemory\n10485760\n");
    ask(&["set", "order", "1"]);
    redis.kill();
    assert!(connect(redis.port()).is_err());
    redis.restart();
    assert_eq!(ask(&["get", "order"]), "1\n");
}

#[test]
fn postgres_keeps_separate_databases_across_a_kill() {
    let mut postgres = Postgres::start();
    let ask = |url: &str, sql: &str| output_of(program("psql").args(["-XAtc", sql, url]));
    let (first, second) = (postgres.new_database(), postgres.new_database());
    ask(&first, "create table orders as select 1");
    ask(&second, "create table orders as select 2");
    postgres.kill();
    assert!(connect(postgres.port()).is_err());
    postgres.restart();
    assert_eq!([ask(&first, "table orders"), ask(&second, "table orders")], ["1\n", "2\n"]);
}

#[test]
fn rabbitmq_keeps_its_queues_across_a_kill() {
    let mut rabbitmq = RabbitMq::start_with("default_user_tags.orders = true");
    let declare = "import pika, sys; \
        pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel().queue_declare('orders', durable=True)";
    output_of(python().args(["-c", declare, &rabbitmq.url()]));
    rabbitmq.kill();
    assert!(connect(rabbitmq.port()).is_err());
    rabbitmq.restart();
    assert!(rabbitmq.ctl(&["list_queues"]).contains("orders"));
    assert!(rabbitmq.ctl(&["list_users"]).contains("orders"));
}

#[test]
fn a_killed_test_binary_leaves_no_server_or_folder() {
    const NAME: &str = "a_killed_test_binary_leaves_no_server_or_folder";
    if std::env::var_os(NAME).is_some() {
        eprintln!("{}", Redis::shared().port());
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim.args([NAME, "--nocapture"]).env(NAME, "victim").stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut victim = victim.stdout(Stdio::null()).spawn().unwrap();
    let port = BufReader::new(victim.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let setting = output_of(program("redis-cli").args(["-p", &port, "config", "get", "dir"]));
    let folder = Path::new(setting.lines().nth(1).unwrap());
    assert!(folder.exists());
    victim.kill().unwrap();
    victim.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    while folder.exists() || connect(port.parse().unwrap()).is_ok() {
        assert!(Instant::now() < deadline, "the server or its folder is still there");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn the_proxy_stalls_cuts_and_refuses() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::to(listener.local_addr().unwrap().port());
    let read = |stream: &mut TcpStream| stream.read(&mut [0; 8]).map_err(|error| error.kind());
    let mut client = connect(proxy.port()).unwrap();
    let mut server = listener.accept().unwrap().0;

    proxy.stall(true);
    client.write_all(b"x").unwrap();
    server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(read(&mut server), Err(ErrorKind::WouldBlock));
    server.set_read_timeout(None).unwrap();
    proxy.stall(false);
    assert_eq!(read(&mut server), Ok(1));

    proxy.refuse(true);
    let refused = connect(proxy.port()).map_err(|error| error.kind()).and_then(|mut stream| read(&mut stream));
    assert_eq!(refused, Err(ErrorKind::ConnectionReset));
    server.write_all(b"yz").unwrap();
    assert_eq!(read(&mut client), Ok(2));

    proxy.cut();
    assert_eq!([read(&mut client), read(&mut server)], [Err(ErrorKind::ConnectionReset); 2]);
}
