# METADATA
# title: Deciding
# description: From a part's label and its path to an outcome, the rules that deny it, and a node's obligations.
package partseal.decide

import data.partseal.formula
import data.partseal.media
import data.partseal.settings
import data.partseal.shape

# METADATA
# entrypoint: true
result := {"fingerprint": _fingerprint, "decision": _decision} if shape.path(input)

# The compiler writes the index as data, where the linter does not look.
_fingerprint := data.partseal.index.fingerprint # regal ignore:unresolved-reference

# A denial has obligations too: a part that shadow mode lets through must still be sealed and filtered.
_decision := {"outcome": "denied", "rules": _rules, "obligations": _obligations, "regions": set()} if {
	count(_rules) > 0
} else := {"outcome": _outcome, "rules": set(), "obligations": _obligations, "regions": _regions}

_rules := _deny | settings.team_denials

default _outcome := "sealed"

_outcome := "transform" if _transforming

_outcome := "readable" if _reader

# Denials

_deny contains "part.undeclared" if {
	some undeclared in input.label.undeclared
	undeclared != "category"
}

_deny contains "category.undeclared" if "category" in input.label.undeclared

_deny contains "principal.unknown" if {
	some principal in array.concat([input.sender, input.recipient], input.nodes)
	not principal.known
}

_deny contains "sender.not-allowed" if {
	not input.echo
	not formula.all_hold(input.label.senders, input.sender.attributes)
}

_deny contains "purpose.not-allowed" if {
	is_array(input.label.purposes)
	not input.purpose in input.label.purposes
}

_deny contains "purpose.not-allowed" if {
	_hipaa
	input.purpose in {null, ""}
}

_deny contains "node.not-allowed" if {
	some node in _nodes
	not formula.all_hold(input.label.nodes, node.attributes)
}

_deny contains "node.not-certified" if {
	some node in _nodes
	_uncertified(node.attributes)
}

_deny contains "node.caches" if {
	some node in input.nodes
	_caches(node.attributes)
}

_deny contains "node.caches" if _caches(input.recipient.attributes)

_deny contains "reader.not-allowed" if {
	not _transforming
	not _reader
	not _relays
}

_deny contains "transform.not-permitted" if {
	_transforming
	not _permitted
}

_deny contains "transform.not-permitted" if {
	_transformer
	not _transforming
	not input.echo
}

_deny contains "content.blocked" if input.blocked

_deny contains "part.too-large" if input.oversize

# Nodes: those in between, and a recipient that gets the part without being its reader.

_nodes := array.concat(input.nodes, [input.recipient]) if {
	_recipient_is_node
} else := input.nodes

_recipient_is_node if _transforming

_recipient_is_node if {
	_relays
	not _reader
}

_uncertified(attributes) if {
	input.label.confidentiality == "high"
	not _certified(attributes)
}

_uncertified(attributes) if _lacks_hipaa(attributes)

_certified(attributes) if {
	some attribute in attributes
	startswith(attribute, "certified:")
}

_lacks_hipaa(attributes) if {
	_hipaa
	not "certified:hipaa" in attributes
}

_caches(attributes) if {
	input.label.no_cache
	"caches:true" in attributes
}

_hipaa if "hipaa" in input.label.compliance

_relays if "relays:true" in input.recipient.attributes

# Readers

_reader if {
	not _transforming
	not _transformer
	not _not_the_addressee
	_qualified
	formula.all_hold(input.label.readers, input.recipient.attributes)
}

# An echo tells its own sender nothing new.
_reader if {
	not _transforming
	input.echo
}

_qualified if {
	input.label.derived == false
	_cleared
	not _lacks_hipaa(input.recipient.attributes)
}

# Each input of a derived part asks for its readers, clearance and certification, or for being its origin.
_qualified if {
	input.label.derived
	formula.all_hold(input.label.every_reader, input.recipient.attributes)
	formula.all_hold(input.label.inherited_readers, input.recipient.attributes)
}

_not_the_addressee if {
	input.label.end_to_end
	input.forwarded
}

_cleared if input.label.confidentiality == "public"

_cleared if concat(":", ["clearance", input.label.confidentiality]) in input.recipient.attributes

_regions contains kind if {
	_reader
	some kind, readers in input.label.regions
	_sees(readers)
}

_sees(_) if input.echo

_sees(readers) if formula.all_hold(readers, input.recipient.attributes)

# Transformers

_transforming if is_object(input.transform)

_transformer := data.partseal.transformers[rule] if { # regal ignore:unresolved-reference
	some attribute in input.recipient.attributes
	rule := data.partseal.index.transformers[attribute] # regal ignore:unresolved-reference
}

_permitted if {
	input.transform.operation in _transformer.may
	not input.label.end_to_end
	not input.label.own_readers
	not input.label.inherited_own_readers
	_cleared
	formula.all_hold(_transformer.requires, input.recipient.attributes)
	formula.all_hold(input.label.nodes, input.recipient.attributes)
	not _uncertified(input.recipient.attributes)
	not _caches(input.recipient.attributes)
	count(input.label.declarations) > 0
	every name in array.concat(input.label.declarations, input.label.inherited) {
		name in _transformer.takes
	}
	every type in input.transform.produces {
		media.matches(_transformer.produces, type)
		_type_kept(type)
	}
}

_type_kept(_) if not _transformer.keeps_type

_type_kept(_) if count(input.transform.took) == 0

_type_kept(type) if type in input.transform.took

# Obligations

_obligations contains "seal" if input.label.sealed

_obligations contains "sign" if input.label.signed

_obligations contains "filter" if count(input.label.filters) > 0

_obligations contains "no-store" if input.label.no_cache

_obligations contains "audit-every-access" if input.label.every_access

_obligations contains "cut-regions" if count(input.label.regions) > 0

_obligations contains "permit" if _transforming

_obligations contains "retain-none" if {
	_transforming
	_transformer.retain_none
}

_obligations contains "urgent" if {
	input.urgency == "high"
	some senders in settings.urgent_senders
	formula.holds(senders, input.sender.attributes)
}
