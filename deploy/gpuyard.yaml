# Made by `make generate`; do not edit.
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-agent
  namespace: "gpuyard"
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-agent
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-controller
rules:
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies]
    verbs: [list, watch, patch]
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: ["gpuyard"]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["kueue-manager-config"]
    verbs: [list, watch]
  # kopf watches a kind in every namespace or in none.
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: ["apiextensions.k8s.io"]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: ["apps"]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: ["monitoring.coreos.com"]
    resources: [servicemonitors]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [resourceflavors, clusterqueues, localqueues]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturerules]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-agent}
subjects:
  - {kind: ServiceAccount, name: gpuyard-agent, namespace: "gpuyard"}
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-controller}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["apps"]
    resources: [daemonsets]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["monitoring.coreos.com"]
    resources: [servicemonitors]
    verbs: [get, create, update, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
# Source: gpuyard/templates/accounts.yaml
# Events about a Node or a policy live in the default namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-events
  namespace: "default"
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-controller}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuyard-events
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-events}
subjects:
  - {kind: ServiceAccount, name: gpuyard-agent, namespace: "gpuyard"}
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}

---
# Source: gpuyard/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
  labels: {app.kubernetes.io/name: gpuyard-controller}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpuyard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuyard-controller}
    spec:
      serviceAccountName: gpuyard-controller
      # No user ID: the image has one, and OpenShift assigns its own.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {"kubernetes.io/os":"linux"}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpuyard-controller}
      containers:
        - name: controller
          image: "gpuyard:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"10m","memory":"128Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - controller
            - "--agent-priority-class=system-node-critical"
            - "--agent-resources={\"requests\":{\"cpu\":\"10m\",\"memory\":\"128Mi\"}}"
            - "--cdi-dir=/var/run/cdi"
            - "--host-root=/"
            - "--kubelet-root=/var/lib/kubelet"
            - "--kueue-config=kueue-system/kueue-manager-config"
            - "--log-level=info"
            - "--namespace-labels=resource.kubernetes.io/admin-access=true,pod-security.kubernetes.io/enforce=privileged"
            - "--pull-policy=IfNotPresent"
            - "--pull-secrets="
          env:
            - {name: GPUYARD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: GPUYARD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: probes, containerPort: 8081}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 5}
---
# Source: gpuyard/templates/controller.yaml
# The controller would make it, but then no uninstall would remove it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"

---
# Source: gpuyard/templates/agent-confinement.yaml
# RBAC cannot say "only on your own node". A token that is bound to a pod or a Node carries the node's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: is-the-agent
      # In any namespace: with a wrong one, the policy would match nothing and say nothing.
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:gpuyard-agent$')
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: target
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: isSlice
      expression: request.resource.resource == 'resourceslices'
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to its pod or to its Node
    # A slice in another node's pool, at a higher generation, would hide that node's GPUs.
    - expression: >-
        !variables.isSlice || (
          variables.target.spec.?nodeName.orValue('') == variables.node &&
          (request.operation == 'DELETE' || variables.target.spec.pool.name == variables.node) &&
          variables.target.spec.driver in ['gpu.nvidia.com', 'gpu.intel.com'])
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the GPU slices of that node'"
    - expression: >-
        variables.isSlice || (
          variables.target.involvedObject.?kind.orValue('') == 'Node' &&
          variables.target.involvedObject.?name.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only Events about that node'"
---
# Source: gpuyard/templates/policy-checks.yaml
# A CRD's own rules can only refuse.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-policy-warnings
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuyard.dev]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [clusterpolicies]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: transport
      expression: object.spec.?xpu.?otlp.?grpc.or(object.spec.?xpu.?otlp.?http).orValue({})
    - name: path
      expression: "'spec.xpu.otlp.' + (object.spec.?xpu.?otlp.?grpc.hasValue() ? 'grpc' : 'http')"
    - name: headers
      expression: variables.transport.?headers.orValue([])
  validations:
    - expression: object.spec.resourceRegistration != 'dp' || object.spec.?dp.?levelzero.orValue('') == ''
      message: spec.dp.levelzero is obsolete, and is ignored
    - expression: size(variables.headers) == 0 || !variables.transport.?endpoint.orValue('').matches('^(?i)http://')
      messageExpression: variables.path + '.headers are sent unencrypted, as the endpoint is http://'
    - expression: "!variables.transport.?tls.?insecureSkipVerify.orValue(false)"
      messageExpression: variables.path + '.tls.insecureSkipVerify trusts any server; use it only for tests'
    - expression: >-
        !variables.path.endsWith('grpc') || !variables.headers.exists(header, header.name.lowerAscii() in [
          'content-type', 'te', 'user-agent', 'host', 'connection', 'keep-alive', 'proxy-connection',
          'transfer-encoding', 'upgrade'])
      message: spec.xpu.otlp.grpc.headers has a name that gRPC reserves, so it may be dropped or break the call
---
# Source: gpuyard/templates/policy-checks.yaml
# Nor do they know our namespace.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-policy-limits
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuyard.dev]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [clusterpolicies]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: module
      expression: "'gpuyard.' + object.metadata.name + '-gpu'"
  validations:
    - expression: object.spec.?kernelModule.?version.orValue('') == '' || size(variables.module) <= 39
      messageExpression: >-
        'spec.kernelModule.version needs a node label with ' + variables.module +
        ' in its key, which may be 39 characters at most; give the policy a shorter name'
---
# Source: gpuyard/templates/agent-confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-agent
spec:
  policyName: gpuyard-agent
  validationActions: [Deny]

---
# Source: gpuyard/templates/policy-checks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-warnings
spec:
  policyName: gpuyard-policy-warnings
  validationActions: [Warn]
---
# Source: gpuyard/templates/policy-checks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-limits
spec:
  policyName: gpuyard-policy-limits
  validationActions: [Deny]
