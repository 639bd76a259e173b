# Removes the hooks from a node whose daemon was down when the DaemonSet was deleted:
#
#   sed s/NODE/my-node/ deploy/detach.yaml | kubectl create -f -
apiVersion: batch/v1
kind: Job
metadata:
  generateName: enforcer-detach-
  namespace: kube-system
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 600
  template:
    spec:
      nodeName: NODE
      restartPolicy: Never
      automountServiceAccountToken: false
      hostNetwork: true
      hostPID: true
      tolerations:
        - operator: Exists
      containers:
        - name: detach
          image: enforcer:0.1.0
          args: [detach]
          securityContext:
            privileged: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/enforcer}
            - {name: run, mountPath: /run/enforcer}
            - {name: pins, mountPath: /sys/fs/bpf}
      volumes:
        - name: state
          hostPath: {path: /var/lib/enforcer, type: DirectoryOrCreate}
        - name: run
          hostPath: {path: /run/enforcer, type: DirectoryOrCreate}
        - name: pins
          hostPath: {path: /sys/fs/bpf, type: Directory}
