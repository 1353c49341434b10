# From the repository's root:  docker build --file deploy/Dockerfile --tag ackord .
FROM rust:1.100-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin ackord --example orders \
    && mkdir /out /out/data \
    && install --strip target/release/ackord target/release/examples/orders /out

FROM gcr.io/distroless/cc-debian12:nonroot AS base
# For health checks. BusyBox acts as whichever of its programs it is named after.
COPY --from=busybox:1.37-musl /bin/busybox /usr/local/bin/wget
COPY --from=build /out/ackord /usr/local/bin/
USER 65532:65532

# The order example, with the command beside it for the person on call.
FROM base AS orders
COPY --from=build /out/orders /usr/local/bin/
EXPOSE 8080 9464
ENTRYPOINT ["orders"]
CMD ["--listen", "0.0.0.0:8080", "--metrics", "0.0.0.0:9464"]

FROM base AS ackord
COPY --from=build --chown=65532:65532 /out/data /var/lib/ackord
VOLUME /var/lib/ackord
EXPOSE 5672 15672
ENTRYPOINT ["ackord"]
CMD ["broker", "--data", "/var/lib/ackord", "--amqp", "0.0.0.0:5672", "--http", "0.0.0.0:15672"]
