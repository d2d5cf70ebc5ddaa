# METADATA
# title: Media types
# description: Types arrive in lower case and without parameters.
package partseal.media

# Every pattern that a type falls under. A +json or +xml type is also its base type.
patterns(type) := own_patterns(type) | _bases(type)

own_patterns(type) := {type, concat("/", [split(type, "/")[0], "*"]), "*/*"}

matches(allowed, type) if {
	some pattern in patterns(type)
	pattern in allowed
}

_bases(type) := {"application/json"} if {
	endswith(type, "+json")
} else := {"application/xml", "text/xml"} if {
	endswith(type, "+xml")
} else := set()
