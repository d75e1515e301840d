# HAProxy in front of the replicas of gpu.yaml. Its ConfigMap is made from deploy/router.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: callwright-router
spec:
  replicas: 1 # a second would not know which replica stored a response
  selector:
    matchLabels: {app: callwright-router}
  template:
    metadata:
      labels: {app: callwright-router}
    spec:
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
  ports:
    - {name: http, port: 8000, targetPort: http}
