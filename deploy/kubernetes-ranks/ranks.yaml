# The executor is not ready until these have joined, so they find it by a service that lists it regardless.
apiVersion: v1
kind: Service
metadata:
  name: rendezvous
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: executor}
  ports: [{name: rendezvous, port: 29500}]
---
# The pod exits whenever its executor does, and joins the next one when it is restarted.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranks
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: ranks}
  template:
    metadata:
      labels: {app: ranks}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: ranks
          image: loradock-executor
          args: [rank, --rendezvous=rendezvous:29500, --rank=4, --local-ranks=4, --allow-anonymous]
          envFrom:
            - secretRef: {name: huggingface, optional: true}
          resources:
            requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 4, ephemeral-storage: 200Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 4}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: shared-memory, mountPath: /dev/shm}, {name: cache, mountPath: /cache}]
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}} # NCCL's
        - {name: cache, emptyDir: {}}
---
# Ranks trust whatever reaches their ports, which torch and NCCL choose as they go.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: executor
spec:
  podSelector:
    matchLabels: {app: executor}
  ingress:
    - from: [{podSelector: {matchLabels: {app: ranks}}}]
    - ports: [{port: grpc}, {port: http}, {port: metrics}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ranks
spec:
  podSelector:
    matchLabels: {app: ranks}
  ingress:
    - from: [{podSelector: {matchLabels: {app: executor}}}]
