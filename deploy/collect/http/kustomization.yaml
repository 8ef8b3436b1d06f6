# It needs CLUSTER_NAME and HTTP_ENDPOINT: see docs/tasks/replace-gpuid.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: gpuid
    behavior: merge
    literals: [EXPORTER_TYPE=http]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: HTTP_AUTH_TOKEN
          valueFrom: {secretKeyRef: {name: http-credentials, key: token, optional: true}}
