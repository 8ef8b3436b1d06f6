# It needs CLUSTER_NAME: see docs/tasks/replace-gpuid.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
configMapGenerator:
  - name: gpuid
    behavior: merge
    literals: [EXPORTER_TYPE=postgres, POSTGRES_DB=gpuid, POSTGRES_TABLE=serials]
patches:
  - target: {kind: Deployment}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: POSTGRES_HOST
          valueFrom: {secretKeyRef: {name: db-credentials, key: host}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: POSTGRES_USER
          valueFrom: {secretKeyRef: {name: db-credentials, key: username}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: POSTGRES_PASSWORD
          valueFrom: {secretKeyRef: {name: db-credentials, key: password}}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value:
          name: POSTGRES_CA_CERT
          valueFrom: {secretKeyRef: {name: db-credentials, key: ca.crt, optional: true}}
