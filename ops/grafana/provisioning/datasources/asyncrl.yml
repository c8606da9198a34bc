apiVersion: 1
datasources:
  - { name: asyncrl, uid: asyncrl, type: prometheus, access: proxy, url: "http://prometheus:9090" }
