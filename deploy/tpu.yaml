# Two servers on GKE, each on a v6e-16 slice: four hosts of four chips. See docs/cloud.md.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata:
      name: callwright-tpu
    spec:
      replicas: 4
      serviceName: callwright-hosts
      # No host is ready until all have started, and hosts of two versions must not meet.
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: {app: callwright-tpu, slice: callwright-tpu}
      template:
        metadata:
          labels: {app: callwright-tpu, slice: callwright-tpu}
        spec: &pod
          nodeSelector:
            cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
            cloud.google.com/gke-tpu-topology: 4x4
          affinity:
            # A node pool is one slice, and the cluster may have several.
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: cloud.google.com/gke-nodepool
                  matchLabelKeys: [slice]
                  labelSelector:
                    matchLabels: {app: callwright-tpu}
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: cloud.google.com/gke-nodepool
                  mismatchLabelKeys: [slice]
                  labelSelector:
                    matchLabels: {app: callwright-tpu}
          serviceAccountName: callwright
          enableServiceLinks: false # Services would add CALLWRIGHT_* variables of their own
          terminationGracePeriodSeconds: 1870 # the preStop hook, then the drain
          containers:
            - name: callwright
              image: callwright:tpu
              args:
                - serve
                - gs://BUCKET/CHECKPOINT
                - --served-model-name=qwen
                - --host=0.0.0.0
                - --drain-timeout=1800
                - --public-metrics
                - --log-format=json
              env:
                - name: CALLWRIGHT_API_KEY
                  valueFrom:
                    secretKeyRef: {name: callwright, key: api-key}
                - name: CALLWRIGHT_RESPONSE_STORE
                  valueFrom:
                    secretKeyRef: {name: callwright, key: response-store}
                - name: SLICE
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['slice']"}
                - name: CALLWRIGHT_COORDINATOR
                  value: $(SLICE)-0.callwright-hosts:8476
                - name: CALLWRIGHT_NUM_PROCESSES
                  value: "4"
                - name: CALLWRIGHT_PROCESS_ID
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
                # libtpu needs these two. GKE sets them for an indexed Job, but not for a StatefulSet.
                - name: TPU_WORKER_ID
                  value: $(CALLWRIGHT_PROCESS_ID)
                - name: TPU_WORKER_HOSTNAMES
                  value: "$(SLICE)-0.callwright-hosts,$(SLICE)-1.callwright-hosts,\
                    $(SLICE)-2.callwright-hosts,$(SLICE)-3.callwright-hosts"
                - name: JAX_PLATFORMS # fail if there is no TPU, rather than fall back
                  value: tpu,cpu
              ports:
                - {name: http, containerPort: 8000}
              resources:
                limits: {google.com/tpu: 4}
              # Only process 0 serves HTTP. The others exit when it does.
              startupProbe:
                exec: &health
                  command:
                    - sh
                    - -c
                    - >-
                      [ "$CALLWRIGHT_PROCESS_ID" != 0 ] || python -c
                      "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"
                timeoutSeconds: 5
                failureThreshold: 360 # an hour to load and compile
              readinessProbe: {exec: *health, timeoutSeconds: 5, periodSeconds: 2}
              livenessProbe: {exec: *health, timeoutSeconds: 5, failureThreshold: 6}
              lifecycle:
                # After this, SIGTERM on any host makes process 0 drain, and then stop them all.
                preStop:
                  exec:
                    command: [sleep, "30"]
              securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, emptyDir: {}}
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata:
      name: callwright-tpu-b
    spec:
      replicas: 4
      serviceName: callwright-hosts
      podManagementPolicy: Parallel
      updateStrategy: {type: OnDelete}
      selector:
        matchLabels: {app: callwright-tpu, slice: callwright-tpu-b}
      template:
        metadata:
          labels: {app: callwright-tpu, slice: callwright-tpu-b}
        spec: *pod
---
# Gives each host a name, which must resolve before any host is ready.
apiVersion: v1
kind: Service
metadata:
  name: callwright-hosts
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: callwright-tpu}
---
apiVersion: v1
kind: Service
metadata:
  name: callwright-tpu
spec:
  selector: {app: callwright-tpu, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: callwright-tpu
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: callwright-tpu}
