# One shard a pod. docs/many-machines.md has the commands; set the image, and the load in `args`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llmbench-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: llmbench
spec:
  completionMode: Indexed
  # These two and the number after --shard are the same.
  completions: 3
  parallelism: 3
  # A shard that ran again would be alone, and must not end the others either.
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        # Many storage drivers ignore this on a ReadWriteMany volume; optional/chown.yaml is for those.
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {batch.kubernetes.io/job-name: llmbench}
      containers:
        - name: shard
          image: llmbench:0.2.0
          args:
            - sweep
            - --url=$(URL)
            - --concurrency=60,120
            - --duration=$(DURATION)
            - --shard=auto/3
            - --start-at=$(START_AT)
            - --out=$(RUN)
          envFrom:
            - configMapRef: {name: llmbench}
            # For LLMBENCH_API_KEY.
            - secretRef: {name: llmbench, optional: true}
          # No CPU limit: throttling would make the client late.
          resources:
            requests: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /work}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: llmbench-runs}
