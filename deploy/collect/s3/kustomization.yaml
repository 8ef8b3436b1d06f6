# It needs CLUSTER_NAME and S3_BUCKET: see docs/tasks/replace-gpuid.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: gpuid
    behavior: merge
    literals: [EXPORTER_TYPE=s3]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: AWS_ACCESS_KEY_ID
          valueFrom: {secretKeyRef: {name: s3-credentials, key: AWS_ACCESS_KEY_ID, optional: true}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: AWS_SECRET_ACCESS_KEY
          valueFrom: {secretKeyRef: {name: s3-credentials, key: AWS_SECRET_ACCESS_KEY, optional: true}}
