# The last stage is the image to deploy. `demo` holds the scripted agent and mock servers of docker-compose.yml.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release && mkdir /empty

FROM build AS build-demo
RUN cargo build --locked --release --example demo

FROM debian:bookworm-slim AS demo
COPY --from=build-demo /src/target/release/examples/demo /usr/local/bin/
# A new volume takes its owner from the image.
RUN install -d -o 65532 -g 65532 /var/lib/tollgate /run/tollgate /run/mocks
ENV TOLLGATE_STATE_DIR=/var/lib/tollgate
USER 65532:65532

FROM gcr.io/distroless/cc-debian12:nonroot AS tollgate
COPY --from=build /src/target/release/tollgate /usr/local/bin/
COPY LICENSE NOTICE /usr/share/doc/tollgate/
COPY --from=build --chown=65532:65532 /empty /var/lib/tollgate
COPY --from=build --chown=65532:65532 /empty /run/tollgate
ENV TOLLGATE_CONFIG=/etc/tollgate/config.toml
ENV TOLLGATE_STATE_DIR=/var/lib/tollgate
USER 65532:65532
EXPOSE 8899
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["tollgate", "health"]
ENTRYPOINT ["tollgate"]
CMD ["serve"]
