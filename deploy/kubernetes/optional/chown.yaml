# Gives the volume of job.yaml to the shards' user, once, where the storage driver does not apply fsGroup.
# It runs as root, so the namespace needs the `baseline` pod security level meanwhile.
apiVersion: v1
kind: Pod
metadata:
  name: llmbench-chown
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: chown
      image: llmbench:0.2.0
      command: [chown, "1000:1000", /work]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [CHOWN]}
      volumeMounts:
        - {name: runs, mountPath: /work}
  volumes:
    - name: runs
      persistentVolumeClaim: {claimName: llmbench-runs}
