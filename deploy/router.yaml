# HAProxy in front of the replicas of gpu.yaml. Its ConfigMap is made from deploy/router.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: callwright-router
spec:
  replicas: 2
  selector:
    matchLabels: {app: callwright-router}
  template:
    metadata:
      labels: {app: callwright-router}
    spec:
      terminationGracePeriodSeconds: 1870 # the image's stop signal lets open streams end
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          minDomains: 2
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: callwright-router}
      containers:
        - name: haproxy
          image: haproxy:2.6
          args: [-f, /config/haproxy.cfg]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: REPLICAS
              value: _http._tcp.callwright-replicas.$(NAMESPACE).svc.cluster.local
            - name: LISTEN
              value: 0.0.0.0:8080
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 1, memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: http}
          lifecycle:
            preStop: # time for the Service to stop sending new connections
              exec:
                command: [sleep, "15"]
          securityContext: {runAsUser: 99, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: callwright-router}
---
apiVersion: v1
kind: Service
metadata:
  name: callwright-router
spec:
  selector: {app: callwright-router}
  sessionAffinity: ClientIP # only the router that saw a response knows where its prefix is cached
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: callwright-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: callwright-router}
