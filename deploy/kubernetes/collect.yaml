# Holds the volume of job.yaml for an hour, so that `kubectl cp` can fetch the shards' folders.
apiVersion: v1
kind: Pod
metadata:
  name: llmbench-collect
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: hold
      image: llmbench:0.2.0
      command: [sleep, "3600"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: runs, mountPath: /work, readOnly: true}
  volumes:
    - name: runs
      persistentVolumeClaim: {claimName: llmbench-runs}
