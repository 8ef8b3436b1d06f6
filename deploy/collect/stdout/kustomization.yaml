# It needs CLUSTER_NAME: see docs/tasks/replace-gpuid.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: gpuid
    behavior: merge
    literals: [EXPORTER_TYPE=stdout]
