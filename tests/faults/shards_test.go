package faults

// The same clients and faults on six nodes and eight shards, while their databases move and replicas are rebuilt.

import (
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

const shardCount = 8

// replacement drains a node, and brings it back as a new one.
var replacement = fault{"remove and replace", func(c *cluster, victim *node) func() {
	other := c.nodes[(slices.Index(c.nodes, victim)+1)%len(c.nodes)]
	c.run(os.Getenv("DOLERITE"), "cluster", "remove", victim.name, "--server", "http://"+other.host+":8433")
	c.end(victim, syscall.SIGKILL)
	c.must(os.RemoveAll(victim.data))
	return func() { c.start(victim) }
}}

// mover sends one of the databases to another shard now and then.
func mover(moves *atomic.Int64, shards int, databases ...string) func(*client) {
	return func(one *client) {
		time.Sleep(time.Duration(one.random.IntN(4000)) * time.Millisecond)
		database := databases[one.random.IntN(len(databases))]
		if one.execute(fmt.Sprintf("ALTER DATABASE %s SET SHARD %d", database, one.random.IntN(shards))) == nil {
			moves.Add(1)
		}
	}
}

func TestEveryPromiseHoldsWhileDatabasesAndReplicasMove(t *testing.T) {
	// Most faults last longer than a node is waited for.
	random, c := seeded(t), startCluster(t, 6, "--shards", fmt.Sprint(shardCount), "--rebuild-after", "1500ms")
	toBooks := access{database: "bank"}
	c.execute(app, registersSchema+"; COMMIT; CREATE DATABASE bank")
	c.execute(toBooks, bankSchema(20000))
	registers, books, moves := newHistory(), &bank{t: t}, atomic.Int64{}
	stops := []func(){
		c.crowd(2, app, random, func(one *client) { registers.step(one, len(c.nodes)) }),
		c.crowd(1, toBooks, random, books.step),
		c.crowd(1, app, random, mover(&moves, shardCount, "app", "bank")),
	}
	c.torment(append(slices.Clone(allFaults), replacement), time.Duration(*seconds)*time.Second, random)
	for _, stop := range stops {
		stop()
	}

	c.eventually("every shard has three voters again", func() bool {
		told := c.nodes[0].status()
		for _, shard := range told.Shards {
			told.Balanced = told.Balanced && len(shard.Voters) == 3
		}
		return told.Balanced
	})
	if t.Logf("%d moves", moves.Load()); moves.Load() < 5 {
		t.Error("too little was moved to show anything")
	}
	c.judge(registers, books, toBooks)
}
