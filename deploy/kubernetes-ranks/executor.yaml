apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  replicas: 1 # the other pod's ranks belong to one executor
  strategy: {$patch: replace, type: Recreate}
  template:
    spec:
      containers:
        - name: executor
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: LORADOCK_TENSOR_PARALLEL, value: "8"}
            - {name: LORADOCK_LOCAL_RANKS, value: "4"}
            - {name: LORADOCK_RENDEZVOUS, value: "$(POD_IP):29500"}
            # For the ranks' ports, which take no key and which ranks.yaml's policies guard. Calls still need the key.
            - {name: LORADOCK_ALLOW_ANONYMOUS, value: "true"}
          resources:
            requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 4, ephemeral-storage: 200Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
