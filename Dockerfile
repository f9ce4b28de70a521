# Untested: no container engine has built this. docs/testing.md says what was checked instead.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin dolerite && install target/release/dolerite /dolerite

FROM debian:bookworm-slim
# The certificates are for S3, and curl is for the health check.
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/dolerite --shell /usr/sbin/nologin dolerite \
    && install --directory --owner dolerite --group dolerite --mode 700 /var/lib/dolerite
COPY --from=build /dolerite /usr/local/bin/dolerite

USER 10001:10001
VOLUME /var/lib/dolerite
# On these addresses the server starts only once it has a user: give it DOLERITE_ADMIN_PASSWORD.
ENV DOLERITE_DATA=/var/lib/dolerite \
    DOLERITE_PG=0.0.0.0:5433 \
    DOLERITE_HTTP=0.0.0.0:8433 \
    DOLERITE_REDIS=0.0.0.0:6380 \
    DOLERITE_BEDROCK=0.0.0.0:8888
EXPOSE 5433 8433 6380 8888
HEALTHCHECK --interval=5s --start-period=1m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8433/health"]
ENTRYPOINT ["dolerite"]
CMD ["serve"]
