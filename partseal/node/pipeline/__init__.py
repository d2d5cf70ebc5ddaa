"""The one pipeline that every node runs, on requests and on replies:

    authenticate -> decode -> verify -> label -> decide -> record -> fulfil obligations -> encode

`calls.handle` is its entrance. The gateway, the middleware and the client transport are adapters around it.
"""
