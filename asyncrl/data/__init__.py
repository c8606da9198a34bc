"""Files of problems. Every format is turned into lines of JSON, which are parsed only when their row is asked for."""
