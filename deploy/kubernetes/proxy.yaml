apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  replicas: 2
  selector:
    matchLabels: {app: proxy}
  template:
    metadata:
      labels: {app: proxy}
    spec:
      terminationGracePeriodSeconds: 140 # the image's stop signal lets open streams finish
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 99, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: haproxy
          image: haproxy:3.0.30-alpine3.24
          args: [haproxy, -f, /config/haproxy.cfg, -f, /config/kubernetes.cfg]
          env:
            - {name: PROXY_BIND, value: "0.0.0.0:50051"}
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
          ports: [{name: grpc, containerPort: 50051}]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          readinessProbe: {tcpSocket: {port: 50051}, initialDelaySeconds: 5, periodSeconds: 5}
          lifecycle:
            preStop: # until the service has stopped sending new connections here
              exec: {command: [sleep, "10"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: config, mountPath: /config, readOnly: true}]
      volumes:
        - {name: config, configMap: {name: proxy}}
---
# The one address that gRPC clients need, for generating and for managing adapters.
apiVersion: v1
kind: Service
metadata:
  name: loradock
spec:
  selector: {app: proxy}
  ports: [{name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: proxy}
