"""HTTP on libcurl, which owns the connections, TLS, proxies and the parsing of replies."""
