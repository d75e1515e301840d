from callwright.serve.telemetry.request_stats import RequestStats

Record = RequestStats
