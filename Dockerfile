# The last stage is the image to deploy. `demo` holds the scripted agent and mock servers of docker-compose.yml.

FROM rust:1.95-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3
WORKDIR /src
COPY . .
RUN scripts/dist root

FROM build AS build-demo
RUN cargo build --locked --release --example demo

FROM debian:trixie-slim AS demo
COPY --from=build-demo /src/target/release/examples/demo /usr/local/bin/
# A new volume takes its owner from the image.
RUN install -d -o 65532 -g 65532 /var/lib/tollgate /run/tollgate /run/mocks
ENV TOLLGATE_STATE_DIR=/var/lib/tollgate
USER 65532:65532

# scripts/dist puts a directory in this stage's place, and so builds the image with nothing pulled.
FROM scratch AS root
COPY --from=build /src/dist/root /

FROM scratch AS tollgate
COPY --from=root /files /
COPY --from=root --chown=65532:65532 /empty /var/lib/tollgate
COPY --from=root --chown=65532:65532 /empty /run/tollgate
ENV PATH=/usr/local/bin:/usr/bin:/bin
ENV TOLLGATE_CONFIG=/etc/tollgate/config.toml
ENV TOLLGATE_STATE_DIR=/var/lib/tollgate
USER 65532:65532
EXPOSE 8899
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["tollgate", "health"]
ENTRYPOINT ["tollgate"]
CMD ["serve"]
