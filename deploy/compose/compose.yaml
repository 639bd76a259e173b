# The daemon, and an agent in each mode. One daemon serves every labelled container on the host.
#
#   docker compose up -d --wait enforcer
#   AGENT_IMAGE=my-agent docker compose up -d
#   docker compose exec enforcer enforcer stats
#
# The hooks outlive the container. To remove them too:
#
#   docker compose down && docker compose run --rm enforcer detach
name: enforcer

services:
  enforcer:
    image: enforcer:0.1.0
    command: [daemon, --policy, /etc/enforcer/policy.yaml, --take-over]
    restart: unless-stopped
    # To attach programs, to enter agents' networks and to look at their processes.
    cap_add: [NET_ADMIN, SYS_ADMIN, SYS_PTRACE]
    security_opt: [apparmor=unconfined, label=disable]
    pid: host
    cgroup: host
    network_mode: host
    read_only: true
    tmpfs: [/tmp]
    # The daemon holds up to 2 GiB of requests.
    mem_limit: 2560m
    volumes:
      # A folder, since an editor that replaces the file would leave a file's mount behind.
      - ./policy:/etc/enforcer:ro
      - /var/run/docker.sock:/var/run/docker.sock
      - /var/lib/enforcer:/var/lib/enforcer
      - /run/enforcer:/run/enforcer
      - /sys/fs/cgroup:/sys/fs/cgroup
      # A BPF filesystem that the daemon mounts must outlive its container.
      - /sys/fs/bpf:/sys/fs/bpf:rshared
    healthcheck:
      test: [CMD, enforcer, status, --probe, ready]
      interval: 10s
      timeout: 15s
      start_period: 1m

  researcher:
    image: ${AGENT_IMAGE:-my-agent}
    labels:
      enforcer/agent: researcher
      enforcer/requests-per-minute: "10"
    depends_on:
      enforcer: {condition: service_healthy}

  # Writes the certificates that metered agents trust. The key stays on the host.
  trust:
    image: enforcer:0.1.0
    command: [ca, --write, /etc/enforcer-ca]
    network_mode: none
    volumes:
      - /var/lib/enforcer:/var/lib/enforcer
      - /run/enforcer:/run/enforcer
      - trust:/etc/enforcer-ca
    depends_on:
      enforcer: {condition: service_healthy}

  coder:
    image: ${AGENT_IMAGE:-my-agent}
    labels:
      enforcer/agent: coder
      enforcer/mode: metered
      enforcer/usd-per-day: "5"
    # The volume's `env` file lists the variables of other clients.
    environment:
      SSL_CERT_FILE: /etc/enforcer-ca/bundle.pem
      REQUESTS_CA_BUNDLE: /etc/enforcer-ca/bundle.pem
      CURL_CA_BUNDLE: /etc/enforcer-ca/bundle.pem
      NODE_EXTRA_CA_CERTS: /etc/enforcer-ca/ca.pem
    volumes:
      - trust:/etc/enforcer-ca:ro
    depends_on:
      trust: {condition: service_completed_successfully}

volumes:
  trust:
