# Limits who may tolerate gpuyard's device taints. Such a claim gets GPUs that are out of service,
# and a drain does not evict its pods.
{{- $classes := prepend (.Files.Get "vendors.yaml" | fromYaml).deviceClasses "gpuyard.dev" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-tolerations
spec:
  failurePolicy: Fail
  matchConstraints:
    # Kubernetes lets claims in these namespaces have any device already.
    namespaceSelector:
      matchExpressions:
        - {key: resource.kubernetes.io/admin-access, operator: NotIn, values: ["true"]}
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: requests
      expression: >-
        (request.resource.resource == 'resourceclaims' ? dyn(object).?spec : dyn(object).?spec.?spec)
        .?devices.?requests.orValue([])
    # A toleration with no key covers every taint, which matters here only for a class of GPUs.
    - name: tolerates
      expression: >-
        variables.requests.exists(r, (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(form,
          form.?tolerations.orValue([]).exists(t, t.?effect.orValue('') != 'NoExecute' && (
            t.?key.orValue('').startsWith('gpuyard.dev/') || (t.?key.orValue('') == '' &&
              form.deviceClassName.matches('(^|[.])({{ $classes | join "|" | replace "." "[.]" }})$'))))))
  validations:
    # Whoever may write a claim's status can allocate it anything. That is how Kubernetes creates claims from templates.
    # A third check would exceed the cost that one expression may have.
    - expression: >-
        !variables.tolerates ||
        authorizer.group('gpuyard.dev').resource('gpucordons').check('delete').allowed() ||
        authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status')
        .namespace(request.namespace).check('patch').allowed()
      reason: Forbidden
      message: >-
        a toleration of the taints under gpuyard.dev/ gives a claim GPUs that are out of service, and needs the
        role gpuyard-on-call; remove it, or name the key of the taint that you mean
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-tolerations
spec:
  policyName: gpuyard-tolerations
  validationActions: [Deny]
