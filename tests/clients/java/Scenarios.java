import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.GetResponse;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.RpcClient;
import com.rabbitmq.client.StringRpcServer;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentSkipListSet;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** The usual messaging patterns through RabbitMQ's Java client, on the broker at AMQP_URL. */
public final class Scenarios {
    private static final int PATIENCE_MILLISECONDS = 60_000;
    private static final List<String> NAMES = List.of(
            "helloWorld", "roundRobin", "fairDispatch", "publishSubscribe", "routing", "topics", "headers", "rpc",
            "transactions", "confirmSingly", "confirmInBatches", "confirmAsynchronously", "returns");

    private final Connection connection;
    private final Channel channel;

    private Scenarios(Connection connection) throws IOException {
        this.connection = connection;
        this.channel = connection.createChannel();
    }

    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(System.getenv("AMQP_URL"));
        for (String name : NAMES) {
            try (Connection connection = factory.newConnection()) {
                Scenarios.class.getDeclaredMethod(name).invoke(new Scenarios(connection));
            }
            System.out.println(name);
        }
    }

    void helloWorld() throws Exception {
        String queue = durableQueue(Map.of());
        send("", queue, "hello");
        expect("hello", new Worker(queue, 0).take(1));
    }

    void roundRobin() throws Exception {
        String queue = durableQueue(Map.of());
        Worker first = new Worker(queue, 0);
        Worker second = new Worker(queue, 0);
        send("", queue, "a", "b", "c", "d", "e");
        expect("a c e", first.take(3));
        expect("b d", second.take(2));
    }

    void fairDispatch() throws Exception {
        String queue = durableQueue(Map.of());
        Worker stuck = new Worker(queue, 1);
        Worker busy = new Worker(queue, 1);
        send("", queue, "a", "b", "c", "d");
        expect("b c d", busy.take(3));
        stuck.channel.close();
        Delivery again = next(busy.deliveries);
        expect("a true", text(again.getBody()) + " " + again.getEnvelope().isRedeliver());
    }

    void publishSubscribe() throws Exception {
        String exchange = exchange("fanout");
        List<String> queues = List.of(subscribe(exchange, ""), subscribe(exchange, ""));
        send(exchange, "ignored", "a", "b");
        for (String queue : queues) {
            expect("a b", new Worker(queue, 0).take(2));
        }
    }

    void routing() throws Exception {
        String exchange = exchange("direct");
        String urgent = subscribe(exchange, "failed");
        String all = subscribe(exchange, "failed", "paid");
        sendKeys(exchange, "paid", "failed", "browsed");
        expect("failed", drain(urgent));
        expect("paid failed", drain(all));
    }

    void topics() throws Exception {
        String exchange = exchange("topic");
        String paid = subscribe(exchange, "*.*.paid");
        String european = subscribe(exchange, "order.eu.#", "*.eu.paid");
        sendKeys(exchange, "order.eu.paid", "order.us.paid", "order.eu", "refund.eu.paid.late");
        expect("order.eu.paid order.us.paid", drain(paid));
        expect("order.eu.paid order.eu", drain(european));
    }

    void headers() throws Exception {
        String exchange = exchange("headers");
        String all = subscribe(exchange);
        String any = subscribe(exchange);
        channel.queueBind(all, exchange, "", Map.of("x-match", "all", "region", "eu", "items", 2));
        channel.queueBind(any, exchange, "", Map.of("x-match", "any", "region", "eu", "items", 2L));
        for (String order : List.of("eu2", "us2", "us3")) {
            Map<String, Object> headers =
                    Map.of("region", order.substring(0, 2), "items", Integer.parseInt(order.substring(2)));
            channel.basicPublish(exchange, "", new BasicProperties.Builder().headers(headers).build(), bytes(order));
        }
        expect("eu2", drain(all));
        expect("eu2 us2", drain(any));
    }

    void rpc() throws Exception {
        String queue = durableQueue(Map.of());
        StringRpcServer server = new StringRpcServer(connection.createChannel(), queue) {
            @Override
            public String handleStringCall(String request) {
                return request + " is paid";
            }
        };
        Thread serving = new Thread(() -> {
            try {
                server.mainloop();
            } catch (IOException failure) {
                failure.printStackTrace();
            }
        });
        serving.setDaemon(true);
        serving.start();
        for (String replies : List.of(channel.queueDeclare().getQueue(), "amq.rabbitmq.reply-to")) {
            RpcClient client = new RpcClient(channel, "", queue, replies, PATIENCE_MILLISECONDS);
            expect("7 is paid", client.stringCall("7"));
            expect("8 is paid", client.stringCall("8"));
        }
    }

    void transactions() throws Exception {
        String queue = durableQueue(Map.of());
        channel.txSelect();
        send("", queue, "dropped");
        channel.txRollback();
        send("", queue, "a", "b");
        expect("", drain(queue));
        channel.txCommit();
        channel.basicAck(channel.basicGet(queue, false).getEnvelope().getDeliveryTag(), false);
        channel.txRollback();
        channel.basicRecover();
        expect("a b", drain(queue));
    }

    void confirmSingly() throws Exception {
        String queue = durableQueue(Map.of("x-max-length", 2, "x-overflow", "reject-publish"));
        channel.confirmSelect();
        for (boolean fits : List.of(true, true, false)) {
            send("", queue, "order");
            expect(fits, channel.waitForConfirms(PATIENCE_MILLISECONDS));
        }
    }

    void confirmInBatches() throws Exception {
        String queue = durableQueue(Map.of());
        channel.confirmSelect();
        for (int count = 1; count <= 500; count++) {
            send("", queue, "order");
            if (count % 100 == 0) {
                channel.waitForConfirmsOrDie(PATIENCE_MILLISECONDS);
                expect((long) count, channel.messageCount(queue));
            }
        }
    }

    void confirmAsynchronously() throws Exception {
        String queue = durableQueue(Map.of("x-max-length", 900, "x-overflow", "reject-publish"));
        ConcurrentSkipListSet<Long> outstanding = new ConcurrentSkipListSet<>();
        ConcurrentSkipListSet<Long> nacked = new ConcurrentSkipListSet<>();
        CountDownLatch unanswered = new CountDownLatch(1000);
        channel.confirmSelect();
        channel.addConfirmListener(
                (tag, multiple) -> answered(outstanding, tag, multiple).forEach(each -> unanswered.countDown()),
                (tag, multiple) -> answered(outstanding, tag, multiple).forEach(each -> {
                    nacked.add(each);
                    unanswered.countDown();
                }));
        for (int count = 0; count < 1000; count++) {
            outstanding.add(channel.getNextPublishSeqNo());
            send("", queue, "order");
        }
        expect(true, unanswered.await(PATIENCE_MILLISECONDS, TimeUnit.MILLISECONDS));
        expect("100 from 901", nacked.size() + " from " + nacked.first());
    }

    void returns() throws Exception {
        List<String> returned = new ArrayList<>();
        channel.addReturnListener(back -> returned.add(back.getReplyCode() + " " + text(back.getBody())));
        channel.confirmSelect();
        channel.basicPublish("", durableQueue(Map.of()), true, null, bytes("routed"));
        channel.basicPublish(exchange("direct"), "nowhere", true, null, bytes("lost"));
        channel.waitForConfirmsOrDie(PATIENCE_MILLISECONDS);
        expect(List.of("312 lost"), returned);
    }

    /** A consumer on a channel of its own, which acks only what is taken from it. */
    private final class Worker {
        final Channel channel = connection.createChannel();
        final BlockingQueue<Delivery> deliveries = new LinkedBlockingQueue<>();

        Worker(String queue, int prefetch) throws IOException {
            channel.basicQos(prefetch);
            channel.basicConsume(queue, false, (tag, delivery) -> deliveries.add(delivery), tag -> {});
        }

        String take(int count) throws Exception {
            List<String> bodies = new ArrayList<>();
            while (bodies.size() < count) {
                Delivery delivery = next(deliveries);
                bodies.add(text(delivery.getBody()));
                channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
            }
            return String.join(" ", bodies);
        }
    }

    private static List<Long> answered(ConcurrentSkipListSet<Long> outstanding, long tag, boolean multiple) {
        List<Long> tags = new ArrayList<>(outstanding.subSet(multiple ? 0 : tag, tag + 1));
        tags.forEach(outstanding::remove);
        return tags;
    }

    private String durableQueue(Map<String, Object> arguments) throws IOException {
        return channel.queueDeclare("java-" + UUID.randomUUID(), true, false, false, arguments).getQueue();
    }

    private String exchange(String type) throws IOException {
        String name = "java-" + UUID.randomUUID();
        channel.exchangeDeclare(name, type);
        return name;
    }

    private String subscribe(String exchange, String... keys) throws IOException {
        String queue = channel.queueDeclare().getQueue();
        for (String key : keys) {
            channel.queueBind(queue, exchange, key);
        }
        return queue;
    }

    private void send(String exchange, String key, String... bodies) throws IOException {
        for (String body : bodies) {
            channel.basicPublish(exchange, key, MessageProperties.PERSISTENT_TEXT_PLAIN, bytes(body));
        }
    }

    private void sendKeys(String exchange, String... keys) throws IOException {
        for (String key : keys) {
            send(exchange, key, key);
        }
    }

    private String drain(String queue) throws IOException {
        List<String> bodies = new ArrayList<>();
        for (GetResponse got; (got = channel.basicGet(queue, true)) != null; ) {
            bodies.add(text(got.getBody()));
        }
        return String.join(" ", bodies);
    }

    private static Delivery next(BlockingQueue<Delivery> deliveries) throws InterruptedException {
        return Objects.requireNonNull(deliveries.poll(PATIENCE_MILLISECONDS, TimeUnit.MILLISECONDS), "nothing came");
    }

    private static byte[] bytes(String text) {
        return text.getBytes(StandardCharsets.UTF_8);
    }

    private static String text(byte[] bytes) {
        return new String(bytes, StandardCharsets.UTF_8);
    }

    private static void expect(Object expected, Object actual) {
        if (!expected.equals(actual)) {
            throw new AssertionError("expected " + expected + ", got " + actual);
        }
    }
}
