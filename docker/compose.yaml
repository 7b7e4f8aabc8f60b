# Choose one layout; docs/deployment.md explains both.
#
#   --profile host     DuckBrain on the host's loopback; set DUCKBRAIN_STORE unless it is in ~/duckbrain
#   --profile sibling  DuckBrain as a service here; set DUCKBRAIN_IMAGE and DUCKBRAIN_API_KEY

name: duckbrain-proxy

x-proxy: &proxy
  build:
    context: ..
    dockerfile: docker/Dockerfile
  # The same in both layouts, so `docker exec` is too, and so that they can't run together.
  container_name: duckbrain-proxy
  restart: unless-stopped
  # The proxy gives POSTs in flight 5 s, and then closes its outbox.
  stop_grace_period: 20s
  read_only: true
  tmpfs: [/tmp]
  # No process stays root. Each command first becomes the store's owner and loses these (docker/launch.py).
  # KILL lets `docker exec` signal the proxy.
  user: "0:0"
  cap_drop: [ALL]
  cap_add: [CHOWN, DAC_OVERRIDE, SETGID, SETUID, KILL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

services:
  proxy-on-host:
    <<: *proxy
    profiles: [host]
    # The host's loopback can't be reached from a bridge network, not through host.docker.internal either.
    network_mode: host
    volumes:
      - outbox:/var/lib/duckbrain-proxy
      # The folder that holds namespaces/. A mount of that itself would go on showing the one that was lost.
      - type: bind
        source: ${DUCKBRAIN_STORE:-~/duckbrain}
        target: /duckbrain
        # A wrong path is an error, and does not become an empty folder of root's.
        bind: {create_host_path: false}
    environment:
      DUCKBRAIN_PROXY_LISTEN: 127.0.0.1:${PROXY_PORT:-8765}
      DUCKBRAIN_PROXY_UPSTREAM: http://127.0.0.1:${DUCKBRAIN_PORT:-3000}
      DUCKBRAIN_PROXY_STORE: /duckbrain
      DUCKBRAIN_API_KEY: ${DUCKBRAIN_API_KEY:-}

  proxy:
    <<: *proxy
    profiles: [sibling]
    # For the order of stopping. The proxy doesn't wait for DuckBrain's health: it records writes meanwhile.
    depends_on: [duckbrain]
    networks: [default, upstream]
    volumes:
      - outbox:/var/lib/duckbrain-proxy
      # DuckBrain's keys are not on it.
      - duckbrain:/duckbrain
    ports:
      - 127.0.0.1:${PROXY_PORT:-8765}:8765
      # The same number on both sides, so that the link from `page` works on the host.
      - 127.0.0.1:${CONSOLE_PORT:-8766}:${CONSOLE_PORT:-8766}
    environment:
      # A published port arrives on the container's own interface, not on its loopback.
      DUCKBRAIN_PROXY_LISTEN: 0.0.0.0:8765
      DUCKBRAIN_PROXY_CONSOLE_LISTEN: 0.0.0.0:${CONSOLE_PORT:-8766}
      DUCKBRAIN_PROXY_UPSTREAM: http://duckbrain:3000
      # A name that DuckBrain accepts whether or not it checks Host.
      DUCKBRAIN_PROXY_UPSTREAM_HOST: localhost
      DUCKBRAIN_PROXY_STORE: /duckbrain
      # The names by which other containers call the proxy.
      DUCKBRAIN_PROXY_ALLOWED_HOST: proxy,duckbrain-proxy
      DUCKBRAIN_API_KEY: ${DUCKBRAIN_API_KEY:-}

  duckbrain:
    profiles: [sibling]
    # Your own image of DuckBrain, with its code in /app. Not marked as required, which would bind the host layout too.
    image: ${DUCKBRAIN_IMAGE:-}
    # DuckBrain rewrites its config in its working directory whenever a namespace is created. The image's own
    # is root's, so it works in /data, where the proxy finds that config too. Its keys are an auth.json that
    # you mount, or else the one key.
    entrypoint:
      - sh
      - -euc
      - |
        keys=~/.duckbrain/auth.json
        if [ "$$DUCKBRAIN_AUTH" != none ] && [ ! -e "$$keys" ]; then
          key=$${DUCKBRAIN_API_KEY:?set it to the key that DuckBrain is to ask for, or set DUCKBRAIN_AUTH=none}
          key=$$(printf %s "$$key" | sed 's/["\\]/\\&/g')
          mkdir -p ~/.duckbrain
          (umask 077; printf '{"apiKeys": [{"name": "operator", "key": "%s"}]}' "$$key" > "$$keys")
        fi
        cd /data
        exec node /app/bin/duckbrain.js "$$@" --auth="$$DUCKBRAIN_AUTH"
      - duckbrain
    command: [http, --port=3000, --bind-all]
    # No published port and a network of its own: callers must not go round the proxy, and --bind-all turns
    # off DuckBrain's check of Host.
    networks: [upstream]
    environment:
      # Whatever its config says: anywhere else, the records would be lost with the container.
      DUCKBRAIN_NAMESPACES_PATH: /data/namespaces
      # Left to itself, August would let anybody read and write.
      DUCKBRAIN_AUTH: ${DUCKBRAIN_AUTH:-apikey}
      DUCKBRAIN_API_KEY: ${DUCKBRAIN_API_KEY:-}
      # The image's own entry point makes /data a repository, whose user.email DuckBrain refuses as an author.
      # This one is the author that DuckBrain takes outside a repository.
      GIT_CONFIG_COUNT: "1"
      GIT_CONFIG_KEY_0: user.email
      GIT_CONFIG_VALUE_0: duckbrain@localhost.localdomain
    volumes:
      - duckbrain:/data
    restart: unless-stopped

networks:
  upstream:

# External, so that `docker compose down -v` leaves them. Make each once, with `docker volume create`.
volumes:
  outbox:
    name: ${COMPOSE_PROJECT_NAME}_outbox
    external: true
  duckbrain:
    name: ${COMPOSE_PROJECT_NAME}_duckbrain
    external: true
