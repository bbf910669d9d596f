# OpenAI's API for the whole fleet. A request names its adapter somewhere in a JSON body, where the proxy cannot route by
# it. The gateway puts the name in a header and calls through the proxy, so each adapter stays on few executors.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2 # each uses one core at most, so add more as executors grow
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      terminationGracePeriodSeconds: 140 # longer than the pause before SIGTERM and the grace together
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: gateway
          image: loradock-gateway
          args:
            - gateway
            - --port=8000
            - --address=loradock:50051
            - --redis-url=redis://redis:6379/0 # any replica can then continue a stored response
          env:
            - {name: LORADOCK_API_KEY, valueFrom: {secretKeyRef: {name: api-key, key: LORADOCK_API_KEY}}}
          envFrom:
            - configMapRef: {name: servers}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: "1", memory: 1Gi}
          # Not /health, which follows the executors: while they start, callers should get a 503 and not a refusal.
          readinessProbe: {tcpSocket: {port: 8000}, periodSeconds: 5}
          lifecycle:
            preStop: # until the service has stopped sending new connections here
              exec: {command: [sleep, "10"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: gateway}
