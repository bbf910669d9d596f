# One base model on eight GPUs in two pods, in place of the executors of ../kubernetes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: loradock
resources: [../kubernetes, ranks.yaml]

# Give it the same newName as in ../kubernetes.
images:
  - {name: loradock-executor, newTag: 0.1.0}

patches:
  - path: executor.yaml
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: executor}
