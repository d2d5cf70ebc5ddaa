# METADATA
# title: The shape of the input
# description: |
#   In Rego a rule that touches a missing field does not fire, and a denial that does not fire allows. So both entry
#   points check their whole input first, and give no answer at all for one of another shape. A node refuses then.
package partseal.shape

levels := ["public", "low", "moderate", "high"]

facts(given) if {
	is_string(given.stated)
	_texts(given.sniffed)
	_texts(given.categories)
	_texts(given.detected)
	_texts(given.origin)
	_texts(given.tool)
	is_array(given.claims)
	every claim in given.claims {
		is_object(claim)
		every key, value in claim {
			_claimed(key, value)
		}
	}
}

path(given) if {
	_label(given.label)
	_principal(given.sender)
	_principal(given.recipient)
	_transform(given.transform)
	type_name(given.purpose) in {"string", "null"}
	type_name(given.urgency) in {"string", "null"}
	is_boolean(given.blocked)
	is_boolean(given.echo)
	is_boolean(given.forwarded)
	is_boolean(given.oversize)
	is_array(given.nodes)
	every node in given.nodes {
		_principal(node)
	}
}

_claimed(key, value) if {
	key in {"no_cache", "end_to_end", "own_readers", "signed", "every_access", "derived"}
	is_boolean(value)
} else if {
	key == "confidentiality"
	value in levels
} else if {
	key == "max_size"
	is_number(value)
} else if {
	key == "regions"
	is_array(value)
	every region in value {
		_texts(region)
		count(region) == 2
	}
} else if {
	key in {
		"declarations", "undeclared", "compliance", "senders", "nodes",
		"readers", "purposes", "filters", "emergency", "every_reader",
	}
	_texts(value)
}

_label(label) if {
	label.confidentiality in levels
	_texts(label.declarations)
	_texts(label.undeclared)
	_texts(label.compliance)
	_texts(label.filters)
	_purposes(label.purposes)
	_circuits(label.senders)
	_circuits(label.nodes)
	_circuits(label.readers)
	_circuits(label.every_reader)
	_circuits(label.inherited_readers)
	_texts(label.inherited)
	is_boolean(label.derived)
	is_boolean(label.inherited_own_readers)
	is_boolean(label.no_cache)
	is_boolean(label.end_to_end)
	is_boolean(label.own_readers)
	is_boolean(label.signed)
	is_boolean(label.every_access)
	is_boolean(label.sealed)
	is_object(label.regions)
	every circuits in label.regions {
		_circuits(circuits)
	}
}

_principal(principal) if {
	is_boolean(principal.known)
	_texts(principal.attributes)
}

_transform(job) if {
	is_null(job)
} else if {
	is_string(job.operation)
	_texts(job.produces)
	_texts(job.took)
}

_purposes(purposes) if {
	is_null(purposes)
} else if {
	_texts(purposes)
}

_circuits(circuits) if {
	is_array(circuits)
	every circuit in circuits {
		is_array(circuit)
		every steps in circuit {
			is_array(steps)
			every step in steps {
				is_array(step)
				is_string(step[0])
				is_number(step[1])
			}
		}
	}
}

_texts(values) if {
	is_array(values)
	every value in values {
		is_string(value)
	}
}
