image:
  # What `cargo xtask dist` names it. Load it on each node, or push it and name your registry.
  repository: enforcer
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Any key of docs/policy.md. The daemons reload it without a restart.
policy:
  discovery:
    kubernetes: true
# Files that the policy names, such as its upstream-ca-file, by name.
files: {}
# A ConfigMap of your own with a policy.yaml, in place of `policy` and `files`.
existingConfigMap: ""

ca:
  # A kubernetes.io/tls Secret with the CA that metered pods trust. If empty, the chart makes one and
  # keeps it on upgrade. Set it wherever `helm template` renders the chart, as in Argo CD, since that
  # cannot see the Secret and would make a new CA each time.
  existingSecret: ""
  # Gives the CA's files and variables to pods labelled `enforcer/mode: metered`. Needs
  # MutatingAdmissionPolicy: Kubernetes 1.36, or 1.34 with the beta turned on.
  inject: false

# How long each call may go on at a daemon that has been replaced.
drainSeconds: 300
# How many nodes upgrade at a time.
maxSurge: 1
# The key of a taint that your nodes register with. A daemon removes it once it is enforcing.
startupTaint: ""
logLevel: info

# No CPU limit, since throttling would delay metered calls. The daemon holds up to 2 GiB of requests.
resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 2560Mi}
priorityClassName: system-node-critical
# A node without a daemon limits nothing.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
