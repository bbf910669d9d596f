apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # needs no spare GPU
  selector:
    matchLabels: {app: executor}
  template:
    metadata:
      labels: {app: executor}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9100"}
    spec:
      terminationGracePeriodSeconds: 140 # longer than the drain delay and the grace together
      automountServiceAccountToken: false
      enableServiceLinks: false # the service `loradock` would set LORADOCK_PORT to a URL
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: executor
          image: loradock-executor
          args:
            - executor
            - --device=cuda
            - --http-port=8000 # for routers and controllers that call each pod; other clients use the service `gateway`
            - --store-address=store:50051
            - --redis-url=redis://redis:6379/0
            - --host-cache-size=16GiB # counts towards the memory below
            - --spill-dir=/cache
          env:
            - {name: LORADOCK_API_KEY, valueFrom: {secretKeyRef: {name: api-key, key: LORADOCK_API_KEY}}}
          envFrom:
            - configMapRef: {name: servers}
            - secretRef: {name: huggingface, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9100}
          resources:
            requests: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1, ephemeral-storage: 64Gi} # the model, and spills
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 5, failureThreshold: 360} # the model downloads first
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: shared-memory, mountPath: /dev/shm}, {name: cache, mountPath: /cache}]
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 17Gi}}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: executor
spec:
  clusterIP: None # one DNS record for each ready pod
  selector: {app: executor}
  ports: [{name: grpc, port: 50051}, {name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: executor
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: executor}
---
# Needs the metric in the custom metrics API, for example from prometheus-adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: executor
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: executor}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: loradock_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleUp: # a new executor takes minutes to start, and the queue stays long meanwhile
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 180}]
    scaleDown: # an empty queue does not say how much room there is, so shrink by one and look again
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
