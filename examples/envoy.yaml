# Envoy in front of the radiologist's agent, with partseal as its external processor. From the folder that holds `home`:
#   partseal gateway --config examples/envoy.node.yaml --home home
#   envoy -c examples/envoy.yaml
# Envoy is the principal core-gateway. It takes calls at 8443; partseal listens at 8444, and the agent at 9000.
node: {id: core-gateway, cluster: partseal-example}
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8443}
      filter_chains:
        - transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
              require_client_certificate: true
              common_tls_context:
                tls_params: {tls_minimum_protocol_version: TLSv1_3, tls_maximum_protocol_version: TLSv1_3}
                tls_certificate_sds_secret_configs:
                  - name: own
                    sds_config: {path_config_source: {path: examples/envoy.secret.yaml}}
                validation_context:
                  trusted_ca: {filename: home/ca.pem}
          filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: agent
                use_remote_address: true
                # partseal ends a call that is silent for too long. Envoy's default of 5 minutes would come first.
                stream_idle_timeout: 3600s
                request_headers_timeout: 10s
                max_request_headers_kb: 64
                # The caller's certificate replaces whatever the caller put in x-forwarded-client-cert.
                forward_client_cert_details: SANITIZE_SET
                set_current_client_cert_details: {cert: true, chain: true}
                route_config:
                  virtual_hosts:
                    - name: agent
                      domains: ["*"]
                      routes:
                        # No time-out, or it would cut streams off. No retries, or a message could run twice.
                        - match: {prefix: /}
                          route: {cluster: agent, timeout: 0s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: partseal}
                      failure_mode_allow: false
                      message_timeout: 3600s
                      # partseal states the length of the body that it writes, since many agents cannot read chunks.
                      allow_content_length_header: true
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                      # Tells the agent's answer from Envoy's own, such as "no connection".
                      response_attributes: [response.code_details]
                      # partseal sets the method and replaces every header. A change that Envoy skips must fail the call.
                      mutation_rules: {allow_all_routing: true, allow_envoy: true, disallow_is_error: true}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true

  clusters:
    - name: agent
      load_assignment:
        cluster_name: agent
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # uvicorn and Node close an idle connection after 5 seconds, and a message sent just then would be lost.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config:
            http_protocol_options: {}

    - name: partseal
      load_assignment:
        cluster_name: partseal
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8444}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Within partseal's idle-timeout. Calls under way go on, and new ones show Envoy's newest certificate.
          common_http_protocol_options: {max_connection_duration: 30s}
          explicit_http_config:
            # Past this many calls at once, Envoy opens another connection.
            http2_protocol_options: {max_concurrent_streams: 100}
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context:
            tls_params: {tls_minimum_protocol_version: TLSv1_3, tls_maximum_protocol_version: TLSv1_3}
            alpn_protocols: [h2]
            tls_certificate_sds_secret_configs:
              - name: own
                sds_config: {path_config_source: {path: examples/envoy.secret.yaml}}
            validation_context:
              trusted_ca: {filename: home/ca.pem}
              match_typed_subject_alt_names:
                - san_type: URI
                  matcher: {exact: "spiffe://partseal.local/radiologist"}
