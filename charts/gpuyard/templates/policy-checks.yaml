# Warns about doubtful settings in a ClusterPolicy. A CRD's own validation rules can only reject.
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
    - name: otlp
      expression: object.spec.?otlp.or(object.spec.?xpu.?otlp).orValue({})
    - name: transport
      expression: variables.otlp.?grpc.or(variables.otlp.?http).orValue({})
    - name: path
      expression: >-
        (has(object.spec.otlp) ? 'spec.otlp.' : 'spec.xpu.otlp.') + (has(variables.otlp.grpc) ? 'grpc' : 'http')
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
      messageExpression: variables.path + '.headers has a name that gRPC reserves, so it may be dropped or break the call'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-warnings
spec:
  policyName: gpuyard-policy-warnings
  validationActions: [Warn]
---
# Rejects a policy for a limit that depends on the release's namespace, which a CRD's rules do not know.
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
      expression: "'{{ .Release.Namespace }}.' + object.metadata.name + '-gpu'"
  validations:
    - expression: object.spec.?kernelModule.?version.orValue('') == '' || size(variables.module) <= 39
      messageExpression: >-
        'spec.kernelModule.version needs a node label with ' + variables.module +
        ' in its key, which may be 39 characters at most; give the policy a shorter name'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-limits
spec:
  policyName: gpuyard-policy-limits
  validationActions: [Deny]
