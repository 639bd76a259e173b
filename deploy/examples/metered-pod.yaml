# A pod in kernel mode needs only labels. A metered one also trusts the enforcer's CA, through two
# ConfigMaps that the daemon writes into its namespace. The chart's `ca.inject` adds them by itself.
apiVersion: v1
kind: Pod
metadata:
  name: coder
  labels:
    enforcer/agent: coder
    enforcer/mode: metered
    enforcer/usd-per-day: "5"
spec:
  containers:
    - name: agent
      image: my-agent
      envFrom:
        - configMapRef: {name: enforcer-env}
      volumeMounts:
        - {name: enforcer-ca, mountPath: /etc/enforcer-ca, readOnly: true}
  volumes:
    - name: enforcer-ca
      configMap: {name: enforcer-ca}
