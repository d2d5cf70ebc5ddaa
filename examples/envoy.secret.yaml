# The certificate of the Envoy in envoy.yaml. Given this way, Envoy reads it again whenever it is renewed.
resources:
  - "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret
    name: own
    tls_certificate:
      certificate_chain: {filename: home/principals/core-gateway/cert.pem}
      private_key: {filename: home/principals/core-gateway/key.pem}
