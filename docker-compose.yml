# docker compose up                          the demo: an agent whose only neighbour is Tollgate. It needs no key
# docker compose up gateway-1 gateway-2      the `team` profile: two replicas on PostgreSQL
#
# docs/containers.md explains both, and how to put your own agent in.

name: tollgate

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-tollgate: &tollgate
  <<: *confined
  build: { context: ., target: tollgate }
  restart: unless-stopped
  # Open requests get 25 seconds to finish.
  stop_grace_period: 30s

x-gateway: &gateway
  <<: *tollgate
  profiles: [team]
  depends_on:
    postgres: { condition: service_healthy }
  environment:
    DATABASE_URL: postgres://tollgate:${POSTGRES_PASSWORD:-}@postgres/tollgate?sslmode=disable
    TOLLGATE_STORE_KEY: ${TOLLGATE_STORE_KEY:-}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
  volumes:
    - ./config/compose/team.toml:/etc/tollgate/config.toml:ro
  tmpfs: ["/var/lib/tollgate:uid=65532,gid=65532"]
  networks: [team, database]

services:
  agent:
    <<: *confined
    build: { context: ., target: demo }
    command: [sh, -c, "set -a && . /run/tollgate/env && exec demo agent"]
    depends_on:
      tollgate: { condition: service_healthy }
    volumes:
      - run:/run/tollgate:ro
    networks: [agent]

  tollgate:
    <<: *tollgate
    command: [serve, --sidecar, /run/tollgate]
    depends_on:
      mocks: { condition: service_healthy, restart: true }
    environment:
      # Made up for the demo. Real keys go here too, and never to the agent.
      GITHUB_TOKEN: ghp_TheRealGitHubToken
      OPENAI_API_KEY: sk-proj-TheRealOpenAIKey
    volumes:
      - ./config/compose/demo.toml:/etc/tollgate/config.toml:ro
      - state:/var/lib/tollgate
      - run:/run/tollgate
      - mocks:/run/mocks:ro
    networks: [agent, outside]

  # For the demo only. It plays GitHub, OpenAI and the person who approves, which is why it has the state.
  mocks:
    <<: *confined
    build: { context: ., target: demo }
    command: [demo, mocks]
    init: true
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9443"]
      interval: 1s
      retries: 30
    volumes:
      - state:/var/lib/tollgate
      - mocks:/run/mocks
    networks: [outside]

  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8899:8899", "127.0.0.1:8900:8900"]

  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8909:8899", "127.0.0.1:8910:8900"]

  postgres:
    image: postgres:17-trixie
    profiles: [team]
    restart: unless-stopped
    environment:
      POSTGRES_USER: tollgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tollgate]
      interval: 2s
      retries: 30
    volumes:
      - database:/var/lib/postgresql/data
    networks: [database]

networks:
  agent:
    internal: true
    # Else the host has an address here, and the agent reaches whatever listens on it.
    driver_opts: { com.docker.network.bridge.inhibit_ipv4: "true" }
  outside: {}
  team: {}
  database:
    internal: true

volumes:
  run: {}
  state: {}
  mocks: {}
  database: {}
