# The daemon reloads this file when it changes. docs/policy.md has every key.
discovery:
  docker: unix:///var/run/docker.sock
