# METADATA
# title: Labelling
# description: |
#   From the facts about a part to its label. Every declaration that matches is joined with every claim, and the
#   strictest wins, so a claim can only tighten. Formulas are opaque text here, and a set of them means all of them.
package partseal.label

import data.partseal.media
import data.partseal.shape

# METADATA
# entrypoint: true
result := {"fingerprint": _fingerprint, "label": _label} if shape.facts(input)

# The compiler writes the index as data, where the linter does not look.
_fingerprint := data.partseal.index.fingerprint # regal ignore:unresolved-reference

_label := {
	"declarations": _all("declarations"),
	"undeclared": _undeclared | _stray_category,
	"confidentiality": _level,
	"compliance": _compliance,
	"no_cache": true in {_level == "high", _any("no_cache")},
	"senders": _all("senders"),
	"nodes": _all("nodes"),
	"readers": _readers,
	"end_to_end": _any("end_to_end"),
	"own_readers": _own_readers,
	"purposes": _purposes,
	"signed": _any("signed"),
	"every_access": true in {_hipaa, _any("every_access")},
	"filters": _all("filters"),
	"regions": _all("regions"),
	"max_size": _max_size,
	"emergency": _emergency,
	"sealed": true in {count(_seal_to) > 0, _any("end_to_end")},
	"seal_to": _seal_to,
	"every_reader": _every_reader,
}

# Which declarations match

_types contains type if some type in input.sniffed

_types contains input.stated if not _states_nothing

_states_nothing if {
	input.stated == "application/octet-stream"
	count(input.sniffed) > 0
}

# An aside, such as metadata or an error's text, is of the types found in it. A message cannot do without its asides, so
# their text and JSON need no declaration, and a category that was meant for the parts beside them is no misspelling.

_states_nothing if _aside

# An id that stands for content sent earlier is no more a part than an aside is.
_aside if input.stated in {"application/vnd.partseal.aside", "application/vnd.partseal.reference"}

default _need_no_declaration := set()

_need_no_declaration := {"text/plain", "application/json"} if _aside

# The declarations that are about one of the part's types and, if they name categories, one of its categories.
_candidates contains {"type": type, "rule": rule, "match": match} if {
	some type in _types
	some pattern in media.patterns(type)

	# The index only saves time: it names the declarations that may match, under "" those that need no category.
	some category in array.concat([""], input.categories)
	some rule in data.partseal.index.declarations[pattern][category] # regal ignore:unresolved-reference
	match := data.partseal.declarations[rule].match # regal ignore:unresolved-reference
	pattern in match.media
	_found(object.get(match, "category", []), input.categories)
	not _excepted(match, type)
}

_matches contains candidate if {
	some candidate in _candidates
	_holds(candidate.match)
}

# An exception is tried on each type by itself, and without base types, so that it frees only the type that it names.
_excepted(match, type) if {
	_holds(match.unless)
	some pattern in media.own_patterns(type)
	pattern in match.unless.media
}

# The keys of `match` and of `unless`, other than `media`.
_holds(conditions) if {
	_found(object.get(conditions, "category", []), input.categories) # regal ignore:external-reference
	_found(object.get(conditions, "detects", []), input.detected) # regal ignore:external-reference
	_found(object.get(conditions, "from", []), input.origin) # regal ignore:external-reference
	_found(object.get(conditions, "tool", []), input.tool) # regal ignore:external-reference
}

_matched contains match.type if some match in _matches

_unmatched := (_types - _matched) - _need_no_declaration

_undeclared := _all("undeclared") | _unmatched

_found(wanted, _) if count(wanted) == 0

_found(wanted, present) if {
	some value in wanted
	value in present
}

# A category that no declaration takes up may be a misspelling of one that would have protected the part. The label
# gets a fixed word, since the sender's own text must not reach a log.

default _stray_category := set()

_stray_category := {"category"} if {
	not _aside
	data.partseal.index.uses_categories # regal ignore:unresolved-reference
	some category in input.categories
	not category in _known_categories
}

# A declaration's `detects` need not have found anything for its category to be spelt right.
_known_categories contains category if {
	some candidate in _candidates
	some category in object.get(candidate.match, "category", [])
}

_known_categories contains category if {
	some category in input.categories
	some type in _types
	media.matches(data.partseal.index.categories[category], type) # regal ignore:unresolved-reference
}

# The join

_declarations := [declaration |
	some match in _matches
	declaration := data.partseal.declarations[match.rule] # regal ignore:unresolved-reference
]

_sources := array.concat(_declarations, input.claims)

# See the README before you simplify a comprehension: the embedded engine gets some shorter forms wrong.
_stated(key) := {value | some source in _sources; value := object.get(source, key, null); value != null}

_all(key) := {value | some source in _sources; some value in object.get(source, key, [])}

_any(key) := true in _stated(key)

_compliance := _all("compliance")

_readers := _all("readers")

_hipaa := "hipaa" in _compliance

_level := "high" if {
	_hipaa
} else := shape.levels[max(_ranks)]

_ranks contains 0

_ranks contains rank if {
	some stated in _stated("confidentiality")
	some rank, level in shape.levels
	level == stated
}

default _purposes := null

_purposes := intersection(lists) if {
	lists := {list |
		some purposes in _stated("purposes")
		list := _as_set(purposes)
	}
	count(lists) > 0
}

_as_set(values) := {value | some value in values}

default _max_size := null

_max_size := size if {
	some size in _sizes
	every other in _sizes {
		size <= other
	}
}

_sizes := _stated("max_size")

default _own_readers := false

_own_readers if _any("own_readers")

_own_readers if {
	some claim in input.claims
	_senders_own(claim)
	count(object.get(claim, "readers", [])) > 0
}

_senders_own(source) if count(object.get(source, "declarations", [])) == 0

# The ciphertext asks of a key what a node asks of a reader.

_seal_to contains readers if some readers in _readers

_seal_to contains concat(":", ["clearance", _level]) if _level != "public"

_seal_to contains "certified:hipaa" if _hipaa

# A derived part has the level of all that it derives from, but an origin need not be cleared for its own input. So
# what every reader needs is kept apart: it is what the sources that are not derived ask. The engine seals a derived
# part to that, its readers and its taints.

_every_reader contains formula if some formula in _all("every_reader")

_every_reader contains concat(":", ["clearance", level]) if {
	some source in _underived
	level := object.get(source, "confidentiality", "public")
	level != "public"
}

_every_reader contains formula if {
	some source in _underived
	"hipaa" in object.get(source, "compliance", [])
	some formula in ["clearance:high", "certified:hipaa"]
}

default _underived := []

_underived := [source | some source in _sources; object.get(source, "derived", false) == false] if _any("derived")

# The glass may be broken only if every declaration says so: those that match, and those behind a carried label.

default _emergency := []

_emergency := _all("emergency") if {
	count(_matches) > 0
	_own_readers == false
	_any("end_to_end") == false
	every source in _sources {
		_allows_emergency(source)
	}
}

_allows_emergency(source) if _senders_own(source)

_allows_emergency(source) if count(object.get(source, "emergency", [])) > 0
