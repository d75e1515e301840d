from callwright.serve.options import ServerOptions as ServerOptions
