// Package faults checks a cluster of real processes from the outside.
package faults

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
)

var (
	seconds = flag.Int("seconds", 1, "go through every kind of fault until this long has passed")
	size    = flag.Int("nodes", 3, "the size of the cluster")
	seed    = flag.Uint64("seed", 1, "decides the faults and the clients' choices; 0 draws a fresh one")
	keep    = flag.String("keep", "", "a folder in which to leave the nodes' data and logs")
)

func seeded(t *testing.T) *rand.Rand {
	if *seed == 0 {
		*seed = rand.Uint64()
	}
	t.Logf("-seed %d", *seed)
	return rand.New(rand.NewPCG(*seed, 0))
}

func TestEveryPromiseHoldsUnderFaults(t *testing.T) {
	random, c := seeded(t), startCluster(t, *size)
	c.execute(app, registersSchema+";"+bankSchema(20000))
	registers, books := newHistory(), &bank{t: t}
	stopRegisters := c.crowd(3, app, random, func(one *client) { registers.step(one, *size) })
	stopBank := c.crowd(2, app, random, books.step)
	c.torment(allFaults, time.Duration(*seconds)*time.Second, random)
	stopRegisters()
	stopBank()

	c.judge(registers, books, app)
	c.compareFiles()
}

// judge holds the cluster to what its clients were told.
func (c *cluster) judge(registers *history, books *bank, toBooks access) {
	c.t.Logf("done, refused and unknown: %v on registers, %v transfers", registers.fates, books.counts())
	if registers.fates[committed] < 100 || books.counts()[committed] < 20 {
		c.t.Error("too little was done to show anything")
	}
	if result := registers.check(); result != porcupine.Ok {
		c.t.Errorf("the history is not shown to be linearizable: %v", result)
	}
	for _, n := range c.nodes {
		c.use(n, toBooks, books.reconcile)
	}
	c.run(os.Getenv("DOLERITE"), "verify", "--server", "http://"+c.nodes[0].host+":8433")
}

func TestTheCheckerCatchesReadsThatSkipTheReadIndex(t *testing.T) {
	random, c := seeded(t), startCluster(t, 3)
	c.execute(app, registersSchema)
	c.waitUntilHealthy()
	registers := newHistory()
	c.eventually("a stale read is caught", func() bool {
		stop := c.crowd(3, access{"app", "read_consistency = local"}, random, func(one *client) { registers.step(one, 3) })
		c.torment([]fault{isolation}, time.Second, random)
		stop()
		return registers.check() == porcupine.Illegal
	})
}

func (c *cluster) compareFiles() {
	c.waitUntilHealthy()
	var first []byte
	for _, n := range c.nodes {
		c.end(n, syscall.SIGTERM)
		file, err := os.ReadFile(filepath.Join(n.data, "databases", "app.db"))
		c.must(err)
		if first == nil {
			first = file
		} else if !bytes.Equal(first, file) {
			c.t.Errorf("%s's file differs from %s's", n.name, c.nodes[0].name)
		}
	}
	c.t.Logf("compared %d files of %d bytes", len(c.nodes), len(first))
}
