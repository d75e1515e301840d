from callwright.serve.prompts.capabilities import probe_template

probe = probe_template
