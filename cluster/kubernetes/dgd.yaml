# A scheduler and its workers, with mutual TLS. See docs/clusters.md for the two secrets.
apiVersion: v1
kind: ConfigMap
metadata:
  name: dgd-dask
data:
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "true"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /tls/ca.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /tls/key.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /tls/key.pem
  # A job's driver runs on a worker, as a client.
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /tls/key.pem
  DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL: 30s
---
apiVersion: v1
kind: Service
metadata:
  name: dgd-scheduler
spec:
  selector: {app: dgd-scheduler}
  ports:
    - {port: 8786, targetPort: 8786}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dgd-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: dgd-scheduler}
  template:
    metadata:
      labels: {app: dgd-scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: scheduler
          image: dgd
          command: [dask, scheduler, --protocol, tls, --port, "8786", --dashboard-address, "127.0.0.1:8787"]
          envFrom:
            - configMapRef: {name: dgd-dask}
          ports:
            - containerPort: 8786
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: dgd-tls, defaultMode: 288}  # octal 440
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dgd-worker
spec:
  replicas: 4
  selector:
    matchLabels: {app: dgd-worker}
  template:
    metadata:
      labels: {app: dgd-worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: dgd
          command: [dask, worker, "tls://dgd-scheduler:8786", --nthreads, "4", --memory-limit, 8GiB, --dashboard-address, "127.0.0.1:0"]
          envFrom:
            - configMapRef: {name: dgd-dask}
            - secretRef: {name: dgd-storage, optional: true}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: dgd-tls, defaultMode: 288}  # octal 440
