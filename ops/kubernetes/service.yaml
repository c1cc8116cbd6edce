apiVersion: v1
kind: Service
metadata:
  name: gavel
spec:
  selector: {app.kubernetes.io/name: gavel}
  ports:
    - {name: http, port: 8080, targetPort: http}
