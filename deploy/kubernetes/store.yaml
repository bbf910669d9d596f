# Replicas share nothing but the bucket.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: store
spec:
  replicas: 2
  selector:
    matchLabels: {app: store}
  template:
    metadata:
      labels: {app: store}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9100"}
    spec:
      terminationGracePeriodSeconds: 140 # longer than the drain delay and the grace together
      automountServiceAccountToken: false
      enableServiceLinks: false # the service `loradock` would set LORADOCK_PORT to a URL
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: store
          image: loradock-store
          args: [store, --data-dir=/data, --staging-size=32GiB]
          env:
            - {name: LORADOCK_API_KEY, valueFrom: {secretKeyRef: {name: api-key, key: LORADOCK_API_KEY}}}
          envFrom:
            - configMapRef: {name: servers}
            - secretRef: {name: s3} # LORADOCK_S3_URL, and the AWS variables unless the pod has a role
            - secretRef: {name: huggingface, optional: true}
          ports: [{name: grpc, containerPort: 50051}, {name: metrics, containerPort: 9100}]
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 36Gi}
          startupProbe: {grpc: {port: 50051}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 50051}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: staging, mountPath: /data}, {name: cache, mountPath: /cache}]
      volumes:
        - {name: staging, emptyDir: {}}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  clusterIP: None # one DNS record for each ready pod
  selector: {app: store}
  ports: [{name: grpc, port: 50051}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: store
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: store}
